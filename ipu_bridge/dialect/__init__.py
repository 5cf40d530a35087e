"""The PopART dialect: static shapes, opset 11 plus `ai.graphcore`, and the device's dtypes."""
