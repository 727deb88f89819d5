"""`demo --topology` runs a described network of brokers step by step."""
