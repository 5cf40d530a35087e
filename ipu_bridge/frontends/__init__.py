"""From a source model to an `onnx_ir.Model` at the source's opset."""
