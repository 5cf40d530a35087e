"""`compile`, `load`, and the `Model` that they return."""
