"""PopART's optimizers, operator by operator as its source decomposes them.

The scalars have the names that they have in `compoundscalarhelper.hpp`. Nothing here is shared
with the package's optimizers, which are tested against this.
"""

import numpy as np

from tests.popart_double.session import need

# The values of one weight, and what they are if they are not given.
UNSET = {
    "SGD": {"momentum": 0, "dampening": 0, "velocityScaling": 1, "nesterov": 0},
    "Adam": {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6, "maxWeightNorm": 10},
    "Adaptive": {"alpha": 0.99, "momentum": 0, "eps": 1e-6},
}
SHARED_UNSET = {"learningRate": 0.1, "weightDecay": 0}


def default_key(key):
    return key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}"


class Optimizer:
    """`post_divisor` is what the mean strategy Post leaves for the optimizer to divide by."""

    def __init__(self, fields, post_divisor):
        self.kind, given, self.max_norm, specific = fields
        self.family, self.mode, *self.variants = self.kind.split("/")
        need(self.mode != "Combined", "the double lacks SGD's combined accumulator")
        unset = SHARED_UNSET | UNSET[self.family]
        need(given.keys() <= {"lossScaling", *map(default_key, unset)}, "Invalid key")
        need(all(own.keys() <= unset.keys() for own in specific.values()), "Invalid specific key")
        self.default = {key: given.get(default_key(key), (x, True)) for key, x in unset.items()}
        self.specific = {w: self.default | own for w, own in specific.items()}
        for own in (self.default, *self.specific.values()):
            need(min(value for value, _ in own.values()) >= 0, "a negative value")
            need(own["learningRate"] != (0, True), "Constant, zero learning rate")
            if self.family == "SGD":
                need(not (own["nesterov"][0] and own["dampening"][0]), "dampening should be zero")
        self.loss_scaling = given.get("lossScaling", (1, True))
        self.ls, self.post_divisor = self.loss_scaling[0], post_divisor

    def compiled_in(self):
        """What a replacement must have in common with it."""

        def fixed(own):
            return {key: value for key, (value, is_fixed) in own.items() if is_fixed}

        specific = {w: fixed(own) for w, own in self.specific.items()}
        return self.kind, self.max_norm, self.loss_scaling, fixed(self.default), specific

    def first_state(self, name, weight):
        accumulators = [3] if self._has_momentum(name) else []
        if self.family == "SGD":
            accumulators = [1] if accumulators else []
        else:
            accumulators += [1] if self.mode == "RMSProp" else [1, 2]
        state = {f"Accl{i}___{name}": np.zeros_like(weight) for i in accumulators}
        if "TF" in self.variants:
            state[f"Accl1___{name}"] += 1
        if self.mode in ("Adam", "Lamb"):
            state[f"Step___{name}"] = np.zeros((), np.float32)
        return state

    def updated(self, variables, gradients):
        """The new weights and state, from the accumulated and reduced gradients."""
        update = {"SGD": self._sgd, "Adam": self._adam, "Adaptive": self._rmsprop}[self.family]
        return update(variables, gradients)

    def _values(self, w, keys):
        return (self.specific.get(w, self.default)[key][0] for key in keys.split())

    def _has_momentum(self, w):
        return self.specific.get(w, self.default).get("momentum", (0, True)) != (0, True)

    def _clipped(self, tensors):
        if not self.max_norm:
            return tensors
        norm = np.sqrt(sum(np.square(tensor).sum() for tensor in tensors.values()))
        factor = self.max_norm / np.maximum(norm, self.max_norm)
        return {name: tensor * factor for name, tensor in tensors.items()}

    def _sgd(self, variables, gradients):
        """What is clipped is the velocity or Nesterov's direction, but not the stored velocity.

        Without a momentum it is the scaled gradient: a sum, unless the mean is Running.
        """
        new, directions, rates, shrunk = {}, {}, {}, {}
        for w, g in gradients.items():
            lr, wd, mm, dm = self._values(w, "learningRate weightDecay momentum dampening")
            vs, nesterov = self._values(w, "velocityScaling nesterov")
            if not self._has_momentum(w):
                wdsf0, slr0 = 1 - lr * (1 - dm) * wd, lr * (1 - dm) / (self.ls * self.post_divisor)
                directions[w], rates[w], shrunk[w] = g, slr0, variables[w] * wdsf0
                continue
            swd1, slr2 = (1 - dm) * wd * vs, lr / vs
            dpsf2 = (1 - dm) * vs / (self.ls * self.post_divisor)
            velocity = mm * variables[f"Accl1___{w}"] + swd1 * variables[w] + dpsf2 * g
            new[f"Accl1___{w}"] = directions[w] = velocity
            rates[w], shrunk[w] = slr2, variables[w]
            if nesterov:
                ndsf2 = self.post_divisor / ((1 - dm) * vs)
                directions[w] = vs * (ndsf2 * dpsf2 * g + wd * variables[w]) + mm * velocity
        return new | {w: shrunk[w] - rates[w] * d for w, d in self._clipped(directions).items()}

    def _decay(self, w, mode):
        (wd,) = self._values(w, "weightDecay")
        return wd if mode in self.variants else 0

    def _regularized(self, variables, gradients):
        gs = 1 / (self.ls * self.post_divisor)
        return {
            w: gs * g + self._decay(w, "L2Regularization") * variables[w]
            for w, g in gradients.items()
        }

    def _adam(self, variables, gradients):
        """What is clipped is the unscaled mean gradient, with its L2 decay."""
        new = {}
        for w, g in self._clipped(self._regularized(variables, gradients)).items():
            lr, b1, b2, eps, mwn = self._values(w, "learningRate beta1 beta2 eps maxWeightNorm")
            new[f"Accl1___{w}"] = m = b1 * variables[f"Accl1___{w}"] + (1 - b1) * g
            new[f"Accl2___{w}"] = v = b2 * variables[f"Accl2___{w}"] + (1 - b2) * g * g
            if self.mode in ("Adam", "Lamb"):
                new[f"Step___{w}"] = t = variables[f"Step___{w}"] + 1
                m, v = m / (1 - b1 ** float(t)), v / (1 - b2 ** float(t))
            updater = m / (np.sqrt(v) + eps) + self._decay(w, "Decay") * variables[w]
            r1, r2 = np.linalg.norm(variables[w]), np.linalg.norm(updater)
            if self.mode.startswith("Lamb") and r1 and r2 and mwn:
                lr *= min(r1, mwn) / r2
            new[w] = variables[w] - lr * updater
        return new

    def _rmsprop(self, variables, gradients):
        new, is_tf = {}, "TF" in self.variants
        for w, g in self._regularized(variables, gradients).items():
            lr, a, m, eps = self._values(w, "learningRate alpha momentum eps")
            new[f"Accl1___{w}"] = rms = a * variables[f"Accl1___{w}"] + (1 - a) * g * g
            if self.mode == "CenteredRMSProp":
                new[f"Accl2___{w}"] = mean = a * variables[f"Accl2___{w}"] + (1 - a) * g
                rms = rms - mean * mean
            updater = g / (np.sqrt(rms + eps) if is_tf else np.sqrt(rms) + eps)
            shrunk = variables[w] * (1 - lr * self._decay(w, "Decay"))
            if self._has_momentum(w):
                if is_tf:
                    updater, lr = lr * updater, 1
                new[f"Accl3___{w}"] = updater = m * variables[f"Accl3___{w}"] + updater
            new[w] = shrunk - lr * updater
        return new
