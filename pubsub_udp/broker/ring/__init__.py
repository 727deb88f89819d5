"""A broker in a hash ring: links to all members, hands topics over, and copies them."""
