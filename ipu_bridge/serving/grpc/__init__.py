"""The Open Inference Protocol over gRPC. Nothing imports it unless gRPC is asked for."""
