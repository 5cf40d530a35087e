"""The built-in simulator. It models numbers only, and is not Graphcore's IPUModel."""
