"""A broker in a routed network: carries messages, requests and history along the tree of `routing`."""
