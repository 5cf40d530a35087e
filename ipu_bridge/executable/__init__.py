"""What compiling produces: a lowered graph with its signature."""
