import numpy as np
import pytest

from tests.lowering.microsoft.support import check, levels, refused
from tests.support import Const, normal

X, WEIGHTS, BIAS = normal(2, 3, 8), Const(normal(8, 24) / 3), Const(normal(24))
CACHES = ["y", "key", "value"]


def mask(form, keys):
    """Every query keeps a key, even where it may see only earlier ones."""
    kept = (normal(2, 3, keys) > 0).astype(np.int32)
    kept[..., 0] = 1
    forms = {"none": None, "ends": np.int32([keys, 2]), "keys": kept[:, 0], "pairs": kept}
    return forms[form]


MASKS = pytest.mark.parametrize("form", ["none", "ends", "keys", "pairs"])


@MASKS
@pytest.mark.parametrize(("past", "causal"), [(0, 0), (0, 1), (2, 0), (2, 1)])
def test_attention(form, past, causal):
    state = normal(2, 2, 2, past, 4) if past else None
    operands = (X, WEIGHTS, BIAS, mask(form, 3 + past), state)
    check("Attention", *operands, results=["y", "present"], num_heads=2, unidirectional=causal)


def test_a_mask_of_ends_and_starts():
    check("Attention", X, WEIGHTS, BIAS, np.int32([3, 2, 1, 0]), num_heads=2)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("fill", [-2.0, float(np.finfo(np.float32).min)])
def test_queries_that_see_no_key(fill, causal):
    operands = (X, WEIGHTS, BIAS, np.int32([[0, 0, 0], [0, 1, 1]]))
    check("Attention", *operands, num_heads=2, mask_filter_value=fill, unidirectional=causal)


@pytest.mark.parametrize("shape", [(2, 2, 3, 3), (1, 2, 3, 3), (2, 1, 3, 3)])
def test_attention_bias_scale_and_sizes(shape):
    operands = (X, WEIGHTS, BIAS, mask("keys", 3), None, normal(*shape))
    check("Attention", *operands, num_heads=2, scale=0.2, qkv_hidden_sizes=[6, 6, 12])


def test_what_attention_lacks_is_refused():
    refused("do_rotary", "Attention", X, WEIGHTS, BIAS, num_heads=2, do_rotary=1)
    square = np.ones((2, 1, 3, 3), np.int32)
    refused("mask has the shape", "Attention", X, WEIGHTS, BIAS, square, num_heads=2)
    refused("packed", "MultiHeadAttention", normal(2, 3, 2, 3, 4), num_heads=2)


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantised_attention(columns):
    steps, zeros = abs(normal(*columns)) / 300, levels(np.uint8, *columns)
    operands = (levels(np.uint8, 2, 3, 8), Const(levels(np.uint8, 8, 24)), BIAS, np.float32(0.01))
    operands += (Const(np.asarray(steps)), mask("keys", 5), np.uint8(120), Const(zeros))
    past = normal(2, 2, 2, 2, 4)
    check("QAttention", *operands, past, results=["y", "present"], num_heads=2, unidirectional=1)


@MASKS
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_with_a_past(form, causal):
    new = [normal(2, 3, 8, seed=seed) for seed in range(3)]
    past = [normal(2, 2, 2, 4, seed=seed) for seed in range(2)]
    operands = (*new, BIAS, mask(form, 5), normal(1, 2, 3, 5), *past)
    check("MultiHeadAttention", *operands, results=CACHES, num_heads=2, unidirectional=causal)


@pytest.mark.parametrize(("key", "value"), [((2, 5, 8), (2, 5, 6)), ((2, 2, 5, 4), (2, 2, 5, 4))])
def test_cross_attention(key, value):
    bias = normal(22 if len(key) == 3 else 24)
    operands = (X, normal(*key), normal(*value, seed=1), bias, mask("keys", 5))
    check("MultiHeadAttention", *operands, num_heads=2, scale=0.3)


def angles(pairs):
    return Const(np.cos(normal(12, pairs))), Const(np.sin(normal(12, pairs)))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([4]), np.int64([[0, 5, 2], [7, 8, 9]])])
@pytest.mark.parametrize(
    ("shape", "pairs", "attrs"),
    [
        ((2, 3, 16), 4, {}),
        ((2, 2, 3, 8), 4, {}),
        ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, pairs, attrs, positions, interleaved):
    operands = (normal(*shape), positions, *angles(pairs))
    check("RotaryEmbedding", *operands, interleaved=interleaved, **attrs)


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"do_rotary": 1, "scale": 0.1},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5},
        {"local_window_size": 2},
    ],
)
@pytest.mark.parametrize(
    ("queries", "stored", "lengths"),
    [(3, 0, [3, 3]), (5, 0, [5, 2]), (3, 6, [3, 3]), (1, 4, [5, 3]), (1, 8, [5, 3]), (2, 3, [5])],
    ids=["prompt", "padded prompt", "prompt into a buffer", "token", "buffer", "later prompt"],
)
def test_group_query_attention(queries, stored, lengths, attrs):
    batch = len(lengths)
    new = [normal(batch, queries, width, seed=seed) for seed, width in enumerate([64, 32, 32])]
    past = [normal(batch, 2, stored, 16, seed=seed) if stored else None for seed in range(2)]
    operands = (*new, *past, np.int32(lengths) - 1, Const(np.int32(max(lengths))))
    operands += angles(8) if "do_rotary" in attrs else ()
    check("GroupQueryAttention", *operands, results=CACHES, num_heads=4, kv_num_heads=2, **attrs)


def test_group_query_attention_packed_and_biased():
    past = [normal(2, 2, 4, 16, seed=seed) for seed in range(2)]
    operands = (normal(2, 1, 128), None, None, *past, np.int32([4, 2]), Const(np.int32(5)))
    operands += (None, None, None, normal(2, 1, 1, 5))
    attrs = {"num_heads": 4, "kv_num_heads": 2, "softcap": 2.0}
    check("GroupQueryAttention", *operands, results=CACHES, **attrs)


def test_a_cache_whose_size_is_not_static_is_refused():
    operands = (normal(1, 2, 48), None, None, None, None, np.int32([1]), np.int32(2))
    refused("total_sequence_length", "GroupQueryAttention", *operands, num_heads=1, kv_num_heads=1)
