"""Run PaddlePaddle and ONNX models on Graphcore IPUs, or on a simulator."""
