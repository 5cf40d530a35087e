"""Gradient and optimizer graphs of a lowered graph, for the planner and the simulator.

PopART differentiates by itself, so nothing made here goes to an IPU.
"""
