"""The SDK's top-level modules. Only `python -m ipu_bridge.compat` puts this folder on the path."""
