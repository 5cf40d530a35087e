"""The Paddle frontend. It reads Paddle's files itself, so Paddle need not be installed.

Both program formats become one `program.Program`, in PIR's vocabulary, which one set of rules
writes as standard ONNX with its free dimensions kept.
"""
