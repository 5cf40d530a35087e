"""Other runtimes' interfaces over `ipu_bridge.compile`, so that a program changes one import."""
