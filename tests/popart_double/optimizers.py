"""PopART's optimizers, operator by operator as its source decomposes them.

The scalars have the names that they have in `compoundscalarhelper.hpp`. Nothing here is shared
with the package's optimizers, which are tested against this.
"""

import numpy as np

from tests.popart_double.session import need

DEFAULTS = {
    "SGD": {
        "defaultMomentum": 0,
        "defaultDampening": 0,
        "defaultVelocityScaling": 1,
        "nesterov": 0,
    },
    "Adam": {"defaultBeta1": 0.9, "defaultBeta2": 0.999, "defaultEps": 1e-6},
}
SHARED_DEFAULTS = {"defaultLearningRate": 0.1, "defaultWeightDecay": 0, "lossScaling": 1}


class Optimizer:
    """`post_divisor` is what the mean strategy Post leaves for the optimizer to divide by."""

    def __init__(self, fields, post_divisor):
        kind, given, self.max_norm = fields
        self.family, self.variant = kind.split("/")
        need(self.variant != "Combined", "the double lacks SGD's combined accumulator")
        defaults = SHARED_DEFAULTS | DEFAULTS[self.family]
        need(given.keys() <= defaults.keys(), f"Invalid {self.family} key")
        self.values = defaults | {key: value for key, (value, _) in given.items()}
        need(min(self.values.values()) >= 0, "a negative value")
        need(given.get("defaultLearningRate") != (0, True), "Constant, zero learning rate")
        self.has_momentum = given.get("defaultMomentum", (0, True)) != (0, True)
        self.lr, self.wd, self.ls = (self.values[key] for key in SHARED_DEFAULTS)
        self.post_divisor = post_divisor

    def first_state(self, name, weight):
        if self.family == "Adam":
            moments = {f"Accl{i}___{name}": np.zeros_like(weight) for i in (1, 2)}
            return moments | {f"Step___{name}": np.zeros((), np.float32)}
        return {f"Accl1___{name}": np.zeros_like(weight)} if self.has_momentum else {}

    def updated(self, variables, gradients):
        """The new weights and state, from the accumulated and reduced gradients."""
        if self.family == "Adam":
            return self._adam(variables, gradients)
        return (self._sgd2 if self.has_momentum else self._sgd0)(variables, gradients)

    def _clipped(self, tensors):
        if not self.max_norm:
            return tensors
        norm = np.sqrt(sum(np.square(tensor).sum() for tensor in tensors.values()))
        factor = self.max_norm / np.maximum(norm, self.max_norm)
        return {name: tensor * factor for name, tensor in tensors.items()}

    def _sgd0(self, variables, gradients):
        """What is clipped still has the loss scale, and is a sum unless the mean is Running."""
        rate = self.lr * (1 - self.values["defaultDampening"])
        wdsf0, slr0 = 1 - rate * self.wd, rate / (self.ls * self.post_divisor)
        return {w: variables[w] * wdsf0 - slr0 * g for w, g in self._clipped(gradients).items()}

    def _sgd2(self, variables, gradients):
        """What is clipped is the velocity, or Nesterov's direction. The stored velocity is not."""
        mm, dm, vs, nesterov = (self.values[key] for key in DEFAULTS["SGD"])
        swd1, slr2 = (1 - dm) * self.wd * vs, self.lr / vs
        dpsf2 = (1 - dm) * vs / (self.ls * self.post_divisor)
        ndsf2 = self.post_divisor / ((1 - dm) * vs)
        new, directions = {}, {}
        for w, g in gradients.items():
            velocity = mm * variables[f"Accl1___{w}"] + swd1 * variables[w] + dpsf2 * g
            new[f"Accl1___{w}"] = directions[w] = velocity
            if nesterov:
                directions[w] = vs * (ndsf2 * dpsf2 * g + self.wd * variables[w]) + mm * velocity
        return new | {w: variables[w] - slr2 * d for w, d in self._clipped(directions).items()}

    def _adam(self, variables, gradients):
        """What is clipped is the unscaled mean gradient, with its L2 decay."""
        b1, b2, eps = (self.values[key] for key in DEFAULTS["Adam"])
        l2, decay = (self.wd, 0) if self.variant == "L2Regularization" else (0, self.wd)
        gs, new = 1 / (self.ls * self.post_divisor), {}
        regularized = {w: gs * g + l2 * variables[w] for w, g in gradients.items()}
        for w, g in self._clipped(regularized).items():
            new[f"Accl1___{w}"] = m = b1 * variables[f"Accl1___{w}"] + (1 - b1) * g
            new[f"Accl2___{w}"] = v = b2 * variables[f"Accl2___{w}"] + (1 - b2) * g * g
            new[f"Step___{w}"] = t = variables[f"Step___{w}"] + 1
            updater = m / (1 - b1 ** float(t)) / (np.sqrt(v / (1 - b2 ** float(t))) + eps)
            new[w] = variables[w] - self.lr * (updater + decay * variables[w])
        return new
