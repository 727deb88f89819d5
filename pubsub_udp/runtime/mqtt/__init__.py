"""These modules carry bytes between TCP sockets and the MQTT front end, on any event loop."""
