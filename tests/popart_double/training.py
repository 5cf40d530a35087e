"""The double's training session.

It does not differentiate: each step adds 1 to every variable, and its losses come from `losses`.
"""

import numpy as np

from tests.popart_double.session import Session, need, view


class TrainingSession(Session):
    def __init__(self, machine, model, flow, device, options, loss, optimizer):
        self.loss, self.optimizer = loss, optimizer
        super().__init__(machine, model, flow, device, options)

    def _variables(self):
        found = super()._variables()
        statistics = {
            v.name for n in self.graph if n.op_type == "BatchNormalization" for v in n.inputs[3:]
        }
        for name in found.keys() - statistics:
            kind, values, _ = self.optimizer
            has_momentum = values.get("defaultMomentum", (0, True)) != (0, True)
            for prefix in (
                ["Accl1___", "Accl2___"] if "Adam" in kind else ["Accl1___"] * has_momentum
            ):
                found[prefix + name] = np.zeros_like(found[name])
            if "Adam" in kind:
                found[f"Step___{name}"] = np.zeros((), np.float32)
        return found

    def update_optimizer(self, optimizer):
        need(optimizer[::2] == self.optimizer[::2], "another class of optimizer")
        for key, (value, is_fixed) in self.optimizer[1].items():
            need(not is_fixed or optimizer[1][key][0] == value, f"{key} is constant")
        self.optimizer = optimizer

    def _compute(self, outputs):
        view(outputs[self.loss])[...] = self.machine.losses.pop(0)
        self.on_device = {name: array + 1 for name, array in self.on_device.items()}
