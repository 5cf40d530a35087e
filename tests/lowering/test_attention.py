import numpy as np
import pytest

import ipu_bridge
from tests.support import (
    Const,
    assert_matches,
    check_op,
    lowered_ops,
    normal,
    one_node,
    onnx_reference,
)


@pytest.mark.parametrize("seed", range(40))
def test_attention_with_random_features(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, queries, keys = pick(1, 2), pick(1, 3, 5), pick(1, 4)
    groups = pick(1, 2)
    heads = groups * pick(1, 3)
    attrs = {
        "is_causal": pick(0, 1),
        "qk_matmul_output_mode": pick(0, 1, 2, 3),
        "left_window_size": pick(-1, -1, 0, 2),
        **pick({}, {"scale": 0.3}, {"softcap": 1.5}),
    }
    if not attrs["is_causal"]:
        attrs["right_window_size"] = pick(-1, 1)
    shapes = [(batch, heads, queries, 4), (batch, groups, keys, 4), (batch, groups, keys, 6)]
    if pick(False, True):
        shapes = [(b, length, h * width) for b, h, length, width in shapes]
        attrs.update(q_num_heads=heads, kv_num_heads=groups)
    past = [normal(batch, groups, 2, 4), normal(batch, groups, 2, 6)]
    cache = pick([], past, [None, None, rng.integers(0, keys + 1, batch)])
    total = keys + 2 * (cache is past)
    noise = rng.normal(
        size=(*pick((), (batch, 1), (1, heads)), queries, pick(total, total - 1) or 1)
    )
    mask = pick(None, noise > 0, np.where(noise > 0, noise, -np.inf).astype(np.float32))
    mask = mask if mask is None else pick(Const(mask), mask)
    operands = [normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    check_op(
        "Attention", *operands, mask, *cache, opset=25, outputs=4, reference=onnx_reference, **attrs
    )


@pytest.mark.parametrize("as_float", [False, True])
def test_a_row_that_sees_nothing_is_zero_in_half_precision(as_float):
    mask = np.tril(np.ones((3, 3), bool), -1)
    mask = np.where(mask, 0, -np.inf).astype(np.float32) if as_float else mask
    operands = [normal(1, 2, 3, 4, seed=seed) for seed in range(3)]
    model, feeds = one_node("Attention", *operands, mask, opset=23)
    assert_matches(model, feeds, reference=onnx_reference, tolerance=3e-3, precision="fp16")


def test_causal_grouped_attention_neither_copies_keys_nor_guards_rows():
    operands = normal(1, 4, 3, 8), normal(1, 2, 3, 8), normal(1, 2, 3, 8, seed=1)
    ops = lowered_ops(check_op("Attention", *operands, is_causal=1, opset=23))
    assert not {"Expand", "Tile", "Where"} & set(ops)


def test_heads_that_do_not_divide_are_refused():
    key = normal(1, 2, 3, 4)
    model, _ = one_node("Attention", normal(1, 3, 3, 4), key, key, opset=23)
    with pytest.raises(ipu_bridge.Error, match=r"'node'.*3 query heads"):
        ipu_bridge.compile(model)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [4, 8])
def test_rotary_embedding(interleaved, rotated):
    tables = [Const(normal(10, rotated // 2, seed=seed)) for seed in range(2)]
    operands = normal(2, 2, 3, 8), *tables, np.array([[0, 1, 2], [9, 4, 4]])
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": rotated}
    check_op("RotaryEmbedding", *operands, opset=23, **attrs)
