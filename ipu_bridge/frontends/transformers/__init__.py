"""A generating model of transformers, as torch modules with tensors of fixed shapes."""
