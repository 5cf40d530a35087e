"""Serving models by the Open Inference Protocol (KServe v2), and calling served ones."""
