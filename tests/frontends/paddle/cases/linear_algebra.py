import numpy as np
import paddle

from . import case, floats

WELL_CONDITIONED = floats(2, 5, 5) + 4 * np.eye(5, dtype="float32")

case("inverse", paddle.inverse, WELL_CONDITIONED[:, [3, 0, 4, 2, 1]], free=(0, 1, 2))
case("zero_diagonal", paddle.inverse, np.float32([[0, 2, 0], [0, 0, -4], [1, 0, 0]]), free=())
case("tiny_pivot", paddle.inverse, np.float32([[1e-10, 1], [1, 1]]), free=())
case("one_element", paddle.inverse, floats(2, 3, 1, 1))
