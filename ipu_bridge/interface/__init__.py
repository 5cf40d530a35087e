"""How a model is called: its signature, its batching, and the matching of arguments."""
