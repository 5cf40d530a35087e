"""Training: on the simulator, on IPUs, and across processes."""
