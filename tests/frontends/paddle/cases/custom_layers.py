import paddle
from paddle.static.nn import static_pylayer

from . import case, floats

X = floats(2, 3)

case("one_result", lambda x: static_pylayer(paddle.tanh, [x * 2]) * x, X)
case("two_results", lambda x, y: static_pylayer(lambda a, b: [a * b, a - b], [x, y]), X, X + 1)
