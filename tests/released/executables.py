"""The sources and options of the stored `.ipub` files, and the calls that test them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

import ipu_bridge
from tests.support import normal, onnx_reference, parse

FOLDER = Path(__file__).parent / "executables_v1"


@dataclass
class Case:
    source: onnx.ModelProto
    feeds: dict
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-5
    to_source_feeds: Callable = dict

    def expected(self, names=None):
        """The source's tensors by name, from ONNX's own evaluator. By default, its outputs."""
        source = onnx.ModelProto()
        source.CopyFrom(self.source)
        if names is not None:
            del source.graph.output[:]
            source.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        feeds = self.to_source_feeds(self.feeds) | self.options.get("constant_inputs", {})
        results = onnx_reference(source, feeds)
        return {info.name: x for info, x in zip(source.graph.output, results, strict=True)}

    def one_batch(self):
        """The case cut to `batch_size` rows, which is all that `on_layer` takes."""
        if rows := self.options.get("batch_size"):
            return replace(self, feeds={name: x[:rows] for name, x in self.feeds.items()})
        return self


def two_layers():
    """Each node is named as its result, so that a layer's name finds its reference."""
    text = """g (float[n,8] x) => (float[n,4] y) {
        [first] first = MatMul(x, w1)
        [bent] bent = Tanh(first)
        [second] second = MatMul(bent, w2)
        [y] y = Softmax(second)
    }"""
    return parse(text, w1=normal(8, 40) / 3, w2=normal(40, 4) / 6)


def normalised_images(feeds):
    planes = feeds["x"][..., ::-1].transpose(0, 3, 1, 2) / 255
    mean, std = (np.reshape(numbers, (3, 1, 1)) for numbers in (MEAN, STD))
    return {"x": ((planes - mean) / std).astype(np.float32)}


MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
CASES = {
    "batch_axis": Case(
        parse(
            """g (float[n,3] x) => (float[n,5] y, float[5,n] columns) {
                [y] y = MatMul(x, w)
                [columns] columns = Transpose(y)
            }""",
            w=normal(3, 5),
        ),
        {"x": normal(7, 3)},
        {"batch_size": 2},
    ),
    "empty_ports": Case(
        parse(
            """g (float[0,3] past, float[2,3] x) => (float[2,3] y, float[0,3] nothing) {
                [joined] joined = Concat<axis=0>(past, x)
                [y] y = Tanh(joined)
                [nothing] nothing = Slice(x, zero, zero)
            }""",
            zero=[0],
        ),
        {"past": normal(0, 3), "x": normal(2, 3)},
    ),
    "pipeline": Case(
        two_layers(),
        {"x": normal(16, 8)},
        {
            "input_shapes": {"x": (2, 8)},
            "num_ipus": 2,
            "split_at": "second",
            "batches_per_step": 4,
            "replicas": 2,
            "target": "bow",
            "available_memory_proportion": 0.3,
        },
    ),
    "preprocessing": Case(
        parse(
            "g (float[1,3,4,5] x) => (float[1,2,3,4] y) { [y] y = Conv(x, w) }",
            w=normal(2, 3, 2, 2),
        ),
        {"x": np.random.default_rng(0).integers(0, 256, (1, 4, 5, 3), np.uint8)},
        {"preprocess": ipu_bridge.Preprocess("0..1", MEAN, STD, "nhwc_to_nchw", True)},
        to_source_feeds=normalised_images,
    ),
    "half": Case(
        two_layers(),
        {"x": normal(2, 8)},
        {
            "input_shapes": {"x": (2, 8)},
            "precision": "fp16",
            "keep_fp32": ["Softmax", "second"],
            "partials": "half",
        },
        tolerance=2e-3,
    ),
    "dtypes": Case(
        parse(
            """g (int64[3] ids, double[3] wide, bfloat16[3] brain, float gain, bool[3] mask)
            => (int64[3] twice, double[3] product, bfloat16[3] same, float total, bool[3] rest) {
                [twice] twice = Add(ids, ids)
                [product] product = Mul(wide, wide)
                [single] single = Cast<to=1>(brain)
                [negated] negated = Neg(single)
                [same] same = Cast<to=16>(negated)
                [scaled] scaled = Mul(single, gain)
                [total] total = ReduceSum<keepdims=0>(scaled)
                [rest] rest = Not(mask)
            }"""
        ),
        {
            "ids": np.array([-5, 7, 2**29]),
            "wide": normal(3, dtype=np.float64),
            "brain": normal(3, dtype=ml_dtypes.bfloat16),
            "gain": np.array(1.5, np.float32),
            "mask": np.array([True, False, True]),
        },
    ),
    "constant_inputs": Case(
        parse(
            """g (int64[2] shape, float[2,6] x, float[4] bias) => (float[a,b] y) {
                [folded] folded = Reshape(x, shape)
                [y] y = Add(folded, bias)
            }"""
        ),
        {"x": normal(2, 6)},
        {"constant_inputs": {"shape": np.array([3, 4]), "bias": normal(4)}},
    ),
}


def layers_of(model, case):
    """What `on_layer` is given, in order."""
    layers = {}
    model.run(case.one_batch().feeds, on_layer=layers.__setitem__)
    return layers


def describe(model, case):
    """What a model says of itself, as JSON values."""

    def ports(specs):
        return [[s.name, list(s.shape), s.dtype.name, s.batch_axis] for s in specs]

    return {
        "inputs": ports(model.signature.inputs),
        "outputs": ports(model.signature.outputs),
        "keep_fp32": list(model.keep_fp32),
        "layers": [[name, list(x.shape)] for name, x in layers_of(model, case).items()],
        "report": model.report().to_json(),
    }
