"""What every layer uses: options, files, tensors and element types."""
