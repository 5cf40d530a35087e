"""What compiling gives and a file holds: named tensors, and entries that share them."""
