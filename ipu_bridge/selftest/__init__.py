"""The checks that `ipu-bridge selftest` runs on a device."""
