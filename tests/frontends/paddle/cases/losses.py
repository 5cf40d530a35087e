import numpy as np
import paddle.nn.functional as F

from . import case, floats

LOGITS, CHANCES = floats(4, 3), floats(4, 1, low=0.05, high=0.95)

case("hard", lambda x, y: F.cross_entropy(x, y, ignore_index=1), LOGITS, np.int64([0, 1, 2, 2]))
case(
    "soft",
    lambda x: F.cross_entropy(x, F.softmax(x * x), soft_label=True, reduction="none"),
    LOGITS,
)
case("binary", lambda p: [F.log_loss(p, p.flip(0)), F.binary_cross_entropy(p, p.flip(0))], CHANCES)
case("huber", lambda x: F.smooth_l1_loss(x, x * x, "none", 0.5), LOGITS)
