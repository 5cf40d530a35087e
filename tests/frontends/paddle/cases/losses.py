import numpy as np
import paddle
import paddle.nn.functional as F

from . import case, floats, ints

LOGITS, CHANCES = floats(4, 3), floats(4, 1, low=0.05, high=0.95)

case("hard", lambda x, y: F.cross_entropy(x, y, ignore_index=1), LOGITS, np.int64([0, 1, 2, 2]))
case(
    "soft",
    lambda x: F.cross_entropy(x, F.softmax(x * x), soft_label=True, reduction="none"),
    LOGITS,
)
case("binary", lambda p: [F.log_loss(p, p.flip(0)), F.binary_cross_entropy(p, p.flip(0))], CHANCES)
case("huber", lambda x: F.smooth_l1_loss(x, x * x, "none", 0.5), LOGITS)
LABELS = np.int64([0, 1, 2, 2])
case(
    "logistic",
    lambda x: [
        F.binary_cross_entropy_with_logits(x * 30, F.sigmoid(x * x), None, "none", weight)
        for weight in (None, x[0].abs())
    ],
    LOGITS,
    free=(),
)
case("focal", lambda x: F.sigmoid_focal_loss(x, F.sigmoid(x * x)), LOGITS)
case(
    "likelihood",
    lambda x, y: [
        F.nll_loss(x, y),
        F.nll_loss(x, y * 0, ignore_index=0),
        *(F.nll_loss(x, y, x[0].abs(), 1, how) for how in ("none", "sum", "mean")),
    ],
    LOGITS,
    LABELS,
)
case(
    "likelihood_image",
    lambda x, y: F.nll_loss(x, y, reduction="none"),
    floats(2, 3, 4, 5),
    ints(2, 4, 5, high=3),
)
case(
    "divergence",
    lambda x: [F.kl_div(x, F.relu(x), how) for how in ("none", "batchmean", "mean")],
    LOGITS,
)
case("divergence_of_logs", lambda x: F.kl_div(x, x.flip(0), "none", True), LOGITS, legacy=False)
case("smoothing", lambda x: [F.label_smooth(x), F.label_smooth(x, x[:1], 0.3)], LOGITS)
case(
    "logistic_ignored",
    lambda x, y: paddle._C_ops.sigmoid_cross_entropy_with_logits(x, y, None, True, -1),
    LOGITS,
    ints(4, 3, low=-1, high=2, dtype="float32"),
    legacy=False,
)
