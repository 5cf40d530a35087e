"""Devices, and running an executable on one."""
