"""Run a session of ONNX Runtime again and again on mostly the same arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.pieces import SessionChain


class BoundSession:
    """Hands an array over only when it is another than last time. Runs must take turns."""

    def __init__(
        self, session: ort.InferenceSession, constants: Mapping[str, Array], wanted: Sequence[str]
    ) -> None:
        self._session, self._constants, self._wanted = session, constants, list(wanted)
        self._bound: dict[str, Array] = {}
        if not isinstance(session, SessionChain):
            self._binding = session.io_binding()
            self._shapes = {output.name: output.shape for output in session.get_outputs()}
            self._bind_inputs(constants)

    def run(self, feeds: Mapping[str, Array], targets: Mapping[str, Array]) -> list[Array]:
        """The wanted outputs. Others go into `targets`, which are dense and may be fed as well.

        A scatter whose target is also its data writes only the new elements.
        """
        if isinstance(self._session, SessionChain):
            results = self._session.run([*self._wanted, *targets], {**self._constants, **feeds})
            for target in reversed(list(targets.values())):
                target[...] = results.pop().reshape(target.shape)
            return results
        self._bind_inputs(feeds)
        for name in self._wanted:
            self._binding.bind_output(name)
        for name, data in targets.items():
            if self._bound.get(name) is not data:
                self._bound[name] = data
                shape, address = self._shapes[name], data.ctypes.data
                self._binding.bind_output(name, "cpu", 0, data.dtype, shape, address)
        self._session.run_with_iobinding(self._binding)
        # The outputs keep the order in which they were first bound.
        outputs = self._binding.get_outputs_as_ortvaluevector()
        return [np.array(outputs[index].numpy()) for index in range(len(self._wanted))]

    def _bind_inputs(self, feeds: Mapping[str, Array]) -> None:
        for name, data in feeds.items():
            if self._bound.get(name) is not data:
                self._bound[name] = dense = np.require(data, requirements=["C", "A"])
                self._binding.bind_cpu_input(name, dense)
