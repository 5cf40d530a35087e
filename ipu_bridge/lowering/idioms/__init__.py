"""Computations that both the rules and the passes write in the dialect."""
