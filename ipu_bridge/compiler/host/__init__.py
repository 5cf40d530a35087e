"""The cut between the device and the host, for a model that cannot be lowered whole."""
