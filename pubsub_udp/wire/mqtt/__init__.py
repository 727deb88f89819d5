"""The packets of MQTT 3.1.1 and 5, as the OASIS standards define them."""
