import numpy as np
import pytest

from tests.support import assert_matches, normal, parse

BODIES = [
    "y = Add(x, c)",
    "d = Erf(c) e = Mul(d, d) y = Sub(e, x)",
    "s = ReduceMax(x) y = Mul(s, c)",
    "y = Concat<axis=0>(c, x)",
    "y = MatMul(c, x)",
    "i = Cast<to=7>(c) j = Cast<to=7>(x) y = Max(i, j)",
    "z = Sub(c, c) m = Less(z, c) y = Where(m, x, c)",
    "y = Identity(c)",
    "y = Cast<to=7>(c)",
]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
@pytest.mark.parametrize("shape", [(), (512,), (512, 1)])
@pytest.mark.parametrize("body", BODIES)
def test_a_repeated_constant_is_stored_once(body, shape, precision, tolerance, tmp_path):
    text = f"g (float[512,512] x) => (y) {{ c = Expand(core, sizes) {body} }}"
    source = parse(text, core=normal(*shape), sizes=[512, 512])
    feeds = {"x": normal(512, 512)}
    model = assert_matches(source, feeds, precision=precision, tolerance=tolerance)
    model.export_onnx(tmp_path / "lowered.onnx")
    assert (tmp_path / "lowered.onnx").stat().st_size < 10_000


def test_a_repeated_tiny_factor_keeps_its_range():
    text = "g (float[256,256] x) => (y) { c = Expand(core, sizes) y = Mul(x, c) }"
    source = parse(text, core=np.float32(1e-9), sizes=[256, 256])
    assert_matches(source, {"x": normal(256, 256)}, precision="fp16")
