"""Hunts faults in the whole system: a seed picks the brokers, the work and the mishaps, and replays them."""
