import numpy as np
import paddle
from paddle.text import viterbi_decode

from . import case, floats, ints

EMISSIONS, TRANSITIONS, LENGTHS = floats(5, 7, 5), floats(5, 5), np.int64([6, 4, 1, 0, 2])

for ends in (False, True):
    inputs = (EMISSIONS, TRANSITIONS, LENGTHS)
    case(f"scores_{ends}", lambda *x, e=ends: viterbi_decode(*x, e)[0], *inputs)
    case(f"path_{ends}", lambda *x, e=ends: viterbi_decode(*x, e), *inputs, refused=True)
    case(
        f"path_of_known_lengths_{ends}",
        lambda x, steps, e=ends: viterbi_decode(x, steps, paddle.assign(LENGTHS), e),
        EMISSIONS,
        TRANSITIONS,
        free=(),
    )
case(
    "ties",
    lambda x, steps: viterbi_decode(x, steps, paddle.full([3], 6, "int64")),
    ints(3, 6, 4, high=2, dtype="float32"),
    ints(4, 4, high=2, dtype="float32"),
)
case(
    "one_step", lambda *x: viterbi_decode(*x)[0], EMISSIONS[:, :1], TRANSITIONS, LENGTHS.clip(1, 1)
)
