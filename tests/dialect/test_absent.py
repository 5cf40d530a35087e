"""Folding an absent weight gives what folding its data would, but for the data."""

import numpy as np
import onnx_ir as ir
import pytest

import ipu_bridge
from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, is_constant, layout, new_absent

STEPS = {
    "transpose": lambda g, w: g.transpose(w, [1, 0]),
    "transpose twice": lambda g, w: g.transpose(g.transpose(w, [1, 0]), [1, 0]),
    "reshape": lambda g, w: g.reshape(w, [2, 12]),
    "reshape that copies": lambda g, w: g.reshape(g.transpose(w, [1, 0]), [2, 12]),
    "slice": lambda g, w: g.slice(w, {0: slice(1, 3), 1: slice(2, 5)}),
    "split": lambda g, w: g.split(w, [2, 4], 1)[1],
    "expand": lambda g, w: g.expand(w, [3, 4, 6]),
    "scale": lambda g, w: g.mul(g.transpose(w, [1, 0]), 0.5),
    "cast": lambda g, w: g.cast(g.transpose(w, [1, 0]), F16),
    "concat": lambda g, w: g.concat([g.transpose(w, [1, 0])] * 2, 1),
    "product": lambda g, w: g.op("MatMul", np.ones((2, 4), F32), w),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_an_absent_weight_folds_to_the_type_and_layout_that_numpy_gives(step):
    g = Builder(ir.Graph([], [], nodes=[]))
    real, absent = g.const(np.ones((4, 6), F32), name="w"), new_absent(AbsentTensor(F32, (4, 6)))
    wanted, got = step(g, real), step(g, absent)
    assert len(g.graph) == 0 and is_constant(got) and constant(got) is None
    assert (dtype(got), dims(got)) == (dtype(wanted), dims(wanted))
    assert layout(got).strides == layout(wanted).strides
    is_view = np.shares_memory(constant(wanted), constant(real))
    assert (layout(got).storage is layout(absent).storage) == is_view
    if is_view:
        assert layout(got).offset == layout(wanted).offset - layout(real).offset


def test_an_absent_weight_cannot_be_read_or_serialised():
    tensor = AbsentTensor(F32, (2**20, 2**20))
    for read in (tensor.numpy, tensor.tobytes, lambda: np.asarray(tensor)):
        with pytest.raises(ipu_bridge.Error, match="values of the model's weights"):
            read()
