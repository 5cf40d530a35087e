"""Groups of float32 nodes that one kernel of ONNX Runtime computes faster."""
