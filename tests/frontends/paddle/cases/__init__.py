"""Small Paddle programs, a module for each family of rules. They run under Paddle 2 and 3."""

import zlib
from dataclasses import dataclass

import numpy as np
import paddle

LEGACY = paddle.__version__.startswith("2.")
CASES = []


@dataclass
class Case:
    name: str
    function: object
    inputs: tuple
    free: tuple
    legacy: bool
    pir: bool
    refused: bool


def case(name, function, *inputs, free=(0,), legacy=True, pir=True, refused=False):
    """`function` is called in static mode, and may create layers and return several tensors.

    The case is saved with static shapes, and again with the axes `free` of every input left open.
    `refused` marks one that converts but has no static form, such as nonzero.
    """
    CASES.append(Case(name, function, inputs, tuple(free), legacy, pir, refused))


def _rng(shape, seed):
    return np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])


def floats(*shape, seed=0, low=None, high=None, dtype="float32"):
    rng = _rng(shape, seed)
    return np.asarray(
        rng.normal(size=shape) if low is None else rng.uniform(low, high, shape), dtype
    )


def ints(*shape, low=0, high=10, seed=0, dtype="int64"):
    return np.asarray(_rng(shape, seed).integers(low, high, shape), dtype)


def bools(*shape, seed=0):
    return np.asarray(_rng(shape, seed).random(shape) < 0.5)


def raw(op_type, inputs, outputs=("Out",), dtype="float32", **attrs):
    """Append a legacy operator that Paddle 2's Python functions no longer write."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    results = {slot: helper.create_variable_for_type_inference(dtype) for slot in outputs}
    helper.append_op(type=op_type, inputs=inputs, outputs=results, attrs=attrs)
    return results[outputs[0]]


def operator(op_type, inputs, outputs, **attrs):
    """Append a legacy operator with several results. `outputs` gives each slot's dtype."""
    helper = paddle.base.layer_helper.LayerHelper(op_type)
    results = {slot: helper.create_variable_for_type_inference(d) for slot, d in outputs.items()}
    helper.append_op(type=op_type, inputs=inputs, outputs=results, attrs=attrs)
    return list(results.values())
