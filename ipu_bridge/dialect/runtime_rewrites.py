"""Which of ONNX Runtime's graph rewrites, its "optimizers", a session goes without.

Each of its hundred passes sorts and walks the whole graph, even if it then finds nothing. Once a
graph outgrows the processor's cache, every walk costs more per node, so idle passes are left out.
ONNX Runtime ignores a name that it does not know.
"""

from __future__ import annotations

from collections.abc import Set

# These change results.
UNSAFE = (
    "Pad_Fusion",  # merges zero padding into MaxPool, whose own padding is not zero
    "GemmTransposeFusion",  # loses a product that is both transposed and an output
    # These take arithmetic that only resembles a normalisation for one.
    "LayerNormFusionL1",
    "LayerNormFusionL2",
    "SimplifiedLayerNormFusion",
)
# `StandardGraph` does their work as it writes. After any change, a pass checks the whole graph.
_DONE_ALREADY = ("CommonSubexpressionElimination", "ConstantSharing")
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
# A graph needs one of the operators on the left for the passes on the right to find anything.
_PASSES_BY_OPERATORS = {
    ("QuantizeLinear", "DequantizeLinear", "MatMulInteger"): (
        "DoubleQDQPairsRemover",
        "DynamicQuantizeMatMulFusion",
        "EnsureUniqueDQForNodeUnit",
        "MatMulIntegerToFloatFusion",
        "MatMulNBitsFusion",
        "QDQFinalCleanupTransformer",
        "QDQPropagationTransformer",
        "QDQS8ToU8Transformer",
        "QDQSelectorActionTransformer",
        "WeightBiasQuantization",
        "WhereDummyDq",
    ),
    ("GroupQueryAttention",): ("GroupQueryAttentionFusion", "GroupQueryAttentionPreNormFusion"),
    ("Dropout",): ("BiasDropoutFusion",),
    ("LayerNormalization",): (
        "AttentionFusion",
        "BiasSkipLayerNormFusion",
        "EmbedLayerNormFusion",
        "SkipLayerNormFusion",
    ),
    ("Softmax",): ("BiasSoftmaxFusion",),
    ("Erf",): ("GeluFusionL1", "GeluFusionL2"),
    ("Erf", "Gelu", "Tanh"): ("BiasGeluFusion", "FastGeluFusion"),
    ("Sigmoid",): ("QuickGeluFusion", "SwiGluFusion"),
    ("Conv", "ConvTranspose", *_POOLS): (
        "ConvActivationFusion",
        "ConvAddActivationFusion",
        "NchwcTransformer",
        "NhwcTransformer",
    ),
    ("Gather", "Slice"): (
        "GatherSliceToSplitFusion",
        "GatherToSliceFusion",
        "SliceConcatToSpaceToDepthFusion",
    ),
    ("MatMul",): (
        "MatMulActivationFusion",
        "MatMulAddFusion",
        "MatMulScaleFusion",
        "MatmulTransposeFusion",
    ),
    ("MatMul", "Gemm"): ("GemmActivationFusion",),
    ("Transpose",): ("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"),
    ("Reshape",): ("ReshapeFusion",),
}


def disabled_rewrites(op_types: Set[str]) -> list[str]:
    """The unsafe rewrites, and those with nothing to do in a graph of these operators."""
    disabled = [*UNSAFE, *_DONE_ALREADY]
    for operators, passes in _PASSES_BY_OPERATORS.items():
        if op_types.isdisjoint(operators):
            disabled += passes
    return disabled
