"""`inferenceModel`, `trainingModel`, and the `PoplarExecutor` that they return."""

from __future__ import annotations

import copy
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import torch

from ipu_bridge.base.files import StrPath
from ipu_bridge.compat.poptorch import optim, saving
from ipu_bridge.compat.poptorch.arguments import Call
from ipu_bridge.compat.poptorch.blocks import module_repr
from ipu_bridge.compat.poptorch.compiled import Compiled, as_poptorch_errors, micro_batches
from ipu_bridge.compat.poptorch.engine import Engine
from ipu_bridge.compat.poptorch.enums import ConnectionType, OutputMode
from ipu_bridge.compat.poptorch.errors import Error, Misuse
from ipu_bridge.compat.poptorch.forward import Modes
from ipu_bridge.compat.poptorch.optimizer_state import OptimizerLink
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.training import Training
from ipu_bridge.compat.poptorch.weights import Sharing, weights_of, write_weights

_log = logging.getLogger("ipu_bridge")


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """Wrap a module for inference. It is compiled at its first call, with its weights of then."""
    return PoplarExecutor(model, options, training=False)


def trainingModel(
    model: Any, options: Options | None = None, optimizer: Any = None
) -> PoplarExecutor:
    """Wrap a module whose forward computes a loss, so that each call trains it.

    The module sees its trained weights whenever it is used. The default optimizer is SGD at a rate
    of 0.01.
    """
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)


def load(filename: StrPath, edit_opts_fn: Any = None) -> NoReturn:
    raise Error(
        "poptorch.load is not provided, since it would unpickle a model from a file. Make the "
        f"model, load its state_dict, wrap it, and call loadExecutable({str(filename)!r})."
    )


class PoplarExecutor:
    """A wrapped model. It is called as the model is, and has the model's other attributes."""

    _original: torch.nn.Module
    _compiled: Compiled | None = None

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        original = model._original if isinstance(model, PoplarExecutor) else _as_module(model)
        self._options = _own_options(options, training)
        self._original, self._sharing = original, Sharing.of(original)
        # The copy shares the parts and weights, but keeps its own mode and plain attributes.
        self._traced = copy.copy(original)
        self._user_model = original if training else self._traced
        self._own_modes = self._current_modes()
        self._signature = _signature_of(self._traced)
        self._weights_version = self._sharing.version
        self._is_attached = False
        self._optimizer: OptimizerLink | None = None
        if training:
            if optimizer is None:
                optimizer = optim.SGD(original.parameters(), lr=0.01)
            self._optimizer = OptimizerLink(optimizer)
            self._sharing.begin(original, self)

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name == "_user_model":  # not set yet, as in a copy that is being made
            raise AttributeError(name)
        return getattr(self._user_model, name)

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __del__(self) -> None:
        """The module keeps what it has learnt, even if its executor is only dropped."""
        if self._compiled and self._optimizer and not sys.is_finalizing():
            self.destroy()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_online("run")
        call = Call.bound(self._signature, args, kwargs)
        compiled = self._compiled or self._compile(call)
        if not self._optimizer:
            self._follow_training()
        if not self._is_attached:
            self.attachToDevice()
        if not isinstance(compiled.engine, Training) or not self._optimizer:
            return compiled.run(call)
        self._optimizer.send_loaded_state()
        results = compiled.run(call)
        self._sharing.mark_stale(self._traced, compiled.engine.changing)
        return results

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return self._switch_mode(self._user_model.train, *args, **kwargs)

    def eval(self) -> Any:
        return self._switch_mode(self._user_model.eval)

    def _switch_mode(self, switch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The parts are shared, so another wrapper may switch them back before the first call."""
        result = switch(*args, **kwargs)
        if self._user_model.training == (self._optimizer is not None):
            self._own_modes = self._current_modes()
        return result

    # Compiling

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile for these arguments, and do not run."""
        call = Call.bound(self._signature, args, kwargs)
        if self._compiled:
            _log.warning("The call to compile() is ignored, since the model is compiled already.")
        else:
            self._compile(call)

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def destroy(self) -> None:
        """Bring back what was trained, and release the device. A later call compiles again."""
        try:
            if self._compiled and self._optimizer:
                self.copyWeightsToHostIfNeeded()
                self._optimizer.disconnect()
        finally:
            compiled, self._compiled, self._is_attached = self._compiled, None, False
            if self._sharing.owner is self:
                self._sharing.end(self._original)
            if compiled:
                compiled.engine.close()

    def compileAndExport(
        self, filename: StrPath, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def save(
        self, filename: StrPath, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Write the call that the model is compiled for, which `loadExecutable` compiles again.

        What Poplar compiled is kept by `Options.enableExecutableCaching`, and not in this file.
        """
        with as_poptorch_errors():
            saving.save_call(self._require_compiled().example, filename)
        if export_model:
            _log.warning(
                "%s holds neither the model nor its weights, and only loadExecutable reads it. "
                "Save the state_dict too. export_model=False silences this.",
                filename,
            )

    def loadExecutable(self, filename: StrPath) -> None:
        with as_poptorch_errors():
            call = Call.bound(self._signature, *saving.load_call(filename))
        count = micro_batches(self._options)
        self.destroy()
        self._compile(
            call.with_tensors(torch.cat([x] * count) if x.ndim else x for x in call.tensors)
        )

    # Weights

    def copyWeightsToHost(self) -> None:
        with as_poptorch_errors():
            values = self._engine.read()
        stale = self._sharing.mark_current() if self._optimizer else {}
        # A tensor that has taken a stale one's place since the step is newer than the device's.
        write_weights(stale or weights_of(self._traced), values)
        if self._optimizer:
            self._sharing.version += 1

    def copyWeightsToHostIfNeeded(self) -> bool:
        is_needed = bool(self._optimizer and self._compiled and self._sharing.is_stale)
        if is_needed:
            self.copyWeightsToHost()
        return is_needed

    def copyWeightsToDevice(self) -> None:
        """The module's weights replace the device's, even those that have not come back yet."""
        compiled = self._require_compiled()
        if self._optimizer:
            self._sharing.mark_current()
        compiled.write()
        self._weights_version = self._sharing.version

    def copyNamedBuffersToDevice(self) -> None:
        compiled = self._require_compiled()
        if not compiled.updatable:
            raise Error("No named buffers marked as updatable. Use Options.updatableNamedBuffers.")
        compiled.write(compiled.updatable)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load into the module, and into the device too."""
        mismatches = self._user_model.load_state_dict(state_dict, strict)
        if self._compiled:
            self.copyWeightsToDevice()
        return mismatches

    def setOptimizer(self, optimizer: Any) -> None:
        """Train with this optimizer's settings as they are now. Later changes need another call."""
        if not self._optimizer:
            raise Error("setOptimizer needs a poptorch.trainingModel.")
        with as_poptorch_errors():
            self._optimizer.set(optimizer)

    @property
    def rng_state(self) -> list[int]:
        """The seed and the number of updates so far, from which Dropout's masks follow."""
        return self._training_engine("rng_state").random_state()

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        engine = self._training_engine("rng_state")
        if self._optimizer:
            self._optimizer.send_loaded_state()
        engine.set_random_state(state)

    # The device

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        engine = self._engine
        self._require_online("attach")
        if self._is_attached:
            raise Error("Device is already attached.")
        self.copyWeightsToHostIfNeeded()
        self.copyWeightsToDevice()
        with as_poptorch_errors():
            engine.attach()
        self._is_attached = True

    def detachFromDevice(self) -> None:
        """Release the IPUs. The model stays compiled, and its next call takes IPUs again."""
        engine = self._engine
        if not self._is_attached:
            raise Error("Device is not attached.")
        self.copyWeightsToHostIfNeeded()
        with as_poptorch_errors():
            engine.detach()
        self._is_attached = False

    # Inspection

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        if not self._compiled:
            raise Misuse("Model must be compiled before getTensorNames is called.")
        return self._compiled.tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        if not self._compiled or short_name not in self._compiled.anchored:
            raise Misuse(f"No tensor with name {short_name} was anchored in a call.")
        return self._compiled.anchored[short_name]

    def compilationTime(self) -> timedelta:
        if not self._compiled:
            raise Error("Please compile the model before asking how long that took.")
        return self._compiled.compilation_time

    def cycleCount(self) -> NoReturn:
        raise _not_measured("cycleCount")

    def getPerfCounters(self) -> NoReturn:
        raise _not_measured("getPerfCounters")

    def getLatency(self) -> NoReturn:
        raise _not_measured("getLatency")

    def getHostIpuLatency(self) -> NoReturn:
        raise _not_measured("getHostIpuLatency")

    def getComputeLatency(self) -> NoReturn:
        raise _not_measured("getComputeLatency")

    def getIpuHostLatency(self) -> NoReturn:
        raise _not_measured("getIpuHostLatency")

    @property
    def _engine(self) -> Engine:
        return self._require_compiled().engine

    def _training_engine(self, user: str) -> Training:
        if not isinstance(engine := self._engine, Training):
            raise Error(f"{user} is provided only for a poptorch.trainingModel.")
        return engine

    def _require_compiled(self) -> Compiled:
        if not self._compiled:
            raise Error("Model has not been compiled or has been destroyed. Call it first.")
        return self._compiled

    def _require_online(self, action: str) -> None:
        if self._options.connection_type == ConnectionType.Never:
            raise Misuse(
                f"Cannot {action} with an offline device (ConnectionType.Never); only compile."
            )

    def _compile(self, call: Call) -> Compiled:
        settings = None
        if self._optimizer:
            self._sharing.begin(self._original, self)
            settings = self._optimizer.settings_to_compile()
        self._sharing.refresh()
        self._weights_version = self._sharing.version
        compiled = Compiled(self._traced, self._modes(), call, self._options, settings)
        if self._options.connection_type != ConnectionType.Never:
            if self._optimizer and isinstance(compiled.engine, Training):
                self._optimizer.connect(compiled.engine)
            compiled.engine.attach()
            self._is_attached = True
        self._compiled = compiled
        return compiled

    def _modes(self) -> Modes:
        """The parts are shared with the user's module, so their modes are those of the first call.

        But if that module has been switched over for another purpose, as from inference to
        training, then the modes at wrapping hold, or those that this wrapper was switched to.
        """
        now = self._current_modes()
        wanted = self._optimizer is not None
        if self._traced.training == wanted and self._original.training != wanted:
            return now | self._own_modes
        return now

    def _current_modes(self) -> dict[torch.nn.Module, bool]:
        return {part: part.training for part in self._traced.modules()}

    def _follow_training(self) -> None:
        """Take over the weights that an executor of the same module has trained."""
        self._sharing.refresh()
        if self._weights_version != self._sharing.version:
            self.copyWeightsToDevice()


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _as_module(model: Any) -> torch.nn.Module:
    if not callable(model):
        raise TypeError(f"Expected a torch.nn.Module or a callable; got {type(model).__name__}.")
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def _signature_of(model: torch.nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except ValueError:  # a function of torch's that is written in C++
        return inspect.signature(lambda *args, **kwargs: None)


def _own_options(given: Options | None, training: bool) -> Options:
    """A frozen copy, in which the output mode is settled. The user's are frozen too."""
    if given is not None and not isinstance(given, Options):
        raise Error(f"Invalid type: options must be a poptorch.Options; got {type(given)}.")
    if given is None:
        options = Options()
    else:
        given._freeze()
        options = given.clone()
    if not training and options.Training.gradient_accumulation != 1:
        raise Error(
            "Training.gradientAccumulation must be 1 for a poptorch.inferenceModel. To run several "
            "batches in a call, use deviceIterations."
        )
    if options.output_mode == OutputMode.Default:
        options.outputMode(OutputMode.Final if training else OutputMode.All)
    options._freeze()
    return options


def _not_measured(name: str) -> Error:
    return Error(f"{name} is not provided, since a device's runs are not timed. Time the call.")
