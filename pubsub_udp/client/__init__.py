"""What a publisher and a subscriber do with messages. No I/O and no clock."""
