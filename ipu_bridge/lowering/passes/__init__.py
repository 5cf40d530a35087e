"""The passes over a dialect graph. `lowering.pipeline` puts them in order."""
