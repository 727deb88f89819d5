"""What a broker does with messages. No I/O and no clock."""
