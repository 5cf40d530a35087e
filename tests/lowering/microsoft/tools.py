"""ONNX Runtime's optimisers and quantisers, each as a function from one file to another."""

import functools

import onnx
import onnxruntime as ort
from onnxruntime import quantization

# Signed weights saturate ONNX Runtime's own sums on processors without VNNI.
_UNSIGNED = quantization.QuantType.QUInt8


def optimize_in_session(source, target, feeds=None):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.log_severity_level = 4
    ort.InferenceSession(str(source), options, ["CPUExecutionProvider"])


def optimize_transformer(source, target, feeds=None, *, half=False):
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(str(source), "bert", opt_level=0)
    if half:
        model.convert_float_to_float16()
    model.save_model_to_file(str(target))


def quantize_dynamic(source, target, feeds=None):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, weight_type=_UNSIGNED, extra_options=options)


class _OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def quantize_static(source, target, feeds, *, form, **options):
    quantization.quantize_static(
        source,
        target,
        _OneBatch(feeds),
        quant_format=quantization.QuantFormat[form],
        activation_type=_UNSIGNED,
        weight_type=_UNSIGNED,
        **options,
    )


def quantize_blocks(source, target, feeds=None, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # For 4-bit tables the quantiser declares opset 21, but converts no node to it.
    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


TOOLS = {
    "session": optimize_in_session,
    "transformer": optimize_transformer,
    "half": functools.partial(optimize_transformer, half=True),
    "dynamic": quantize_dynamic,
    "operators": functools.partial(quantize_static, form="QOperator"),
    "qdq": functools.partial(quantize_static, form="QDQ"),
    "4bits": functools.partial(quantize_blocks, op_types_to_quantize=("MatMul", "Gather")),
    "8bits": functools.partial(quantize_blocks, bits=8),
}
