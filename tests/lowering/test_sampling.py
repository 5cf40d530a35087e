import numpy as np
import pytest

import ipu_bridge
from tests.support import (
    Const,
    assert_close,
    assert_matches,
    check_op,
    normal,
    one_node,
    onnx_reference,
    parse,
)

X = normal(2, 3, 5, 6)
GRID = 2 * normal(2, 7, 4, 2)
every_mode = pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
every_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
both_alignments = pytest.mark.parametrize("corners", [0, 1])


@every_mode
@every_padding
@both_alignments
def test_images(mode, padding, corners):
    halves = np.float32(np.mgrid[-16:17, -16:17].T[None] / 8)
    modes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    check_op("GridSample", X, GRID, **modes)
    check_op("GridSample", normal(1, 2, 5, 4), halves, **modes)


@every_mode
@every_padding
@pytest.mark.parametrize("sizes", [(5,), (3, 4, 2), (2, 3, 2, 2)])
def test_other_ranks(mode, padding, sizes):
    grid = normal(2, 3, *[1] * (len(sizes) - 1), len(sizes))
    if (mode, padding) == (
        "cubic",
        "border",
    ):  # further out, the reference departs from the runtime
        grid = np.tanh(grid)
    modes = {"mode": mode, "padding_mode": padding, "reference": onnx_reference}
    check_op("GridSample", normal(2, 2, *sizes), grid, **modes)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_first_names_of_modes(mode):
    check_op("GridSample", X, Const(GRID), mode=mode, opset=16)


@both_alignments
def test_reflecting_one_pixel(corners):
    x = normal(2, 3, 1, 1)
    model, feeds = one_node("GridSample", x, GRID, padding_mode="reflection", align_corners=corners)
    assert_matches(model, feeds, reference=lambda *_: [np.broadcast_to(x, (2, 3, 7, 4))])


@every_mode
@every_padding
def test_wild_coordinates_spoil_only_their_own_results(mode, padding):
    grid = np.float32([[[[v, -1] for v in (0.3, 1e30, np.inf, -3e9, -np.inf, np.nan)]]])
    x = normal(1, 1, 1, 6)
    model, feeds = one_node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=1)
    y = ipu_bridge.compile(model).run(feeds)["y0"].ravel()
    assert np.isfinite(y[0])
    assert np.isnan(y[5]) == (mode != "nearest")
    if padding != "reflection":
        assert_close(y[1:5], x.ravel()[[-1, -1, 0, 0]] * (padding == "border"))


def test_an_infinite_edge_stays_out_of_the_zero_padding():
    check_op("GridSample", np.full((2, 1, 2, 2), np.inf, np.float32), np.abs(GRID) + 2)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_])
def test_integers(dtype):
    x = np.abs(X * 3).astype(np.int32).astype(dtype)
    check_op("GridSample", x, GRID, mode="nearest", reference=onnx_reference)
    with pytest.raises(ipu_bridge.CompileError, match="Cast them to float32"):
        check_op("GridSample", x, GRID)


@both_alignments
@pytest.mark.parametrize("sizes", [(4, 5), (2, 3, 4)])
def test_affine_grid(corners, sizes):
    theta = normal(2, len(sizes), len(sizes) + 1)
    check_op("AffineGrid", theta, Const([2, 3, *sizes]), align_corners=corners)


@every_mode
def test_half_precision_keeps_coordinates_in_a_wide_image(mode):
    text = f"""g (float[1,1,2,3001] x, float[1,2,3] theta) => (y) {{
        grid = AffineGrid(theta, size)  y = GridSample<mode="{mode}">(x, grid) }}"""
    feeds = {"x": normal(1, 1, 2, 3001), "theta": np.float32([[[0.913, 0.01, 0.03], [0, 1, 0]]])}
    assert_matches(parse(text, size=[1, 1, 2, 20]), feeds, tolerance=4e-3, precision="fp16")


def test_a_grid_for_another_batch_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match="does not fit"):
        check_op("GridSample", X, GRID[:1])
