"""The rules that write source operators in dialect operators, a module for each family."""

from __future__ import annotations

import importlib
import pkgutil

from ipu_bridge.errors import Unsupported

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

RANDOM = frozenset(
    [
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ]
)
_DATA_DEPENDENT = frozenset(["Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "Unique"])
_TEXT = frozenset(["RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"])


def no_rule(op_type: str) -> Unsupported:
    """Why an operator has no rule."""
    if op_type in _DATA_DEPENDENT:
        return Unsupported("the shape of its result depends on the data, and IPU shapes are static")
    if op_type in _TEXT:
        return Unsupported("it works on strings, which the IPU does not have")
    if op_type in RANDOM:
        return Unsupported(
            "it is random", "Draw the numbers on the host and pass them as an input."
        )
    return Unsupported("there is no lowering for this operator")
