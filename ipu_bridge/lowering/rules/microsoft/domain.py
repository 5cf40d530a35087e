"""What the rules of ONNX Runtime's domain share."""

from __future__ import annotations

from ipu_bridge.errors import Unsupported

DOMAIN = "com.microsoft"


def refuse_if_used(**features: object) -> None:
    """Refuse an optional input that is given, or a flag that is set, where there is no lowering."""
    for name, given in features.items():
        if given:
            raise Unsupported(f"its {name} is not supported")
