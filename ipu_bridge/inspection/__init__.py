"""Looking inside a run: each layer's output, its error, and the layers that need float32."""
