"""The Open Inference Protocol apart from its transport, with the parts that Triton adds."""
