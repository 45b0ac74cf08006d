"""The agent of `haizen edge`: MQTT, the spool, cameras and updates of a fleet."""
