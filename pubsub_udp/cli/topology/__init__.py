"""`demo --topology`: a described network of brokers, played step by step."""
