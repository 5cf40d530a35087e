"""`compile` and `load`: from the user's arguments to a `Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ipu_bridge.api.model import Model
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.options import DEFAULT_TIMEOUT, Options, options_for, with_option_keywords
from ipu_bridge.base.popart_options import overridden
from ipu_bridge.compiler.building import build, uncompiled
from ipu_bridge.compiler.request import Request, make_request
from ipu_bridge.errors import reporting_host_faults
from ipu_bridge.executable import archive
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import Executable
from ipu_bridge.frontends.contents import model_path
from ipu_bridge.frontends.derived import Preprocessed
from ipu_bridge.frontends.paddle.static_program import with_results
from ipu_bridge.frontends.preprocess import Preprocess
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.source import Source
from ipu_bridge.inspection.half_accuracy import warn_if_half_drifts
from ipu_bridge.inspection.optimizing import settle
from ipu_bridge.runtime import devices
from ipu_bridge.runtime.runner import Build


@with_option_keywords()
@reporting_host_faults
def compile(
    source: Any,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    constant_inputs: Mapping[str, Any] | None = None,
    initial_state: Mapping[str, Any] | None = None,
    preprocess: str | Preprocess | Mapping[str, str | Preprocess] | None = None,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    cache_dir: StrPath | None = None,
    dump: StrPath | None = None,
    **options: Any,
) -> Model:
    """Lower a model to the graph that PopART accepts, ready to run.

    With static shapes or buckets this compiles at once. With other free dimensions it compiles at
    the first call, and again for each new shape.

    Args:
        source: the path of an ONNX, TinyMaix or Paddle file, a Paddle prefix, or a folder; a
            Paddle `(program, weights)` as paths or bytes; ONNX as bytes or a ModelProto; a
            `paddle.nn.Layer`; a `paddle.static.Program`, or `(program, scope)`; or a
            `torch.nn.Module` or `ExportedProgram`.
        input_shapes: shapes by input name, to fix free dimensions.
        example_inputs: tensors, in order or by name, whose shapes do the same. With "fp16", real
            values are also used to compare the model with float32. For a live model, they are the
            arguments of `forward`, which may be nested; plain values are fixed.
        constant_inputs: tensors by input name, built into the graph; they leave the signature.
        initial_state: tensors by input name, with which the state begins in place of zeros.
        preprocess: how uint8 images become the input, on the device; see `Preprocess`.
        device: "auto", "ipu", "ipu_model" or "simulator"; or "offline", which only compiles.
        timeout: seconds to wait for IPUs that are busy.
        cache_dir: where Poplar keeps what it compiled, for the next run.
        dump: a folder for the graph after each pass, to find a fault of the compiler.
    """
    source, options = with_results(source, options)
    checked = options_for(compile, options)
    chosen = devices.choose(device, timeout, cache_dir)
    opened = source_for(source, checked, example_inputs, input_shapes, preprocess)
    request = make_request(
        opened, checked, input_shapes, example_inputs, constant_inputs, initial_state, dump
    )
    executable, later = compile_known_shapes(opened, request)
    warn_if_half_drifts(opened, request)
    model = Model(executable, chosen, later)
    chosen.announce()
    return model


@reporting_host_faults
def load(
    path: StrPath,
    *,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    cache_dir: StrPath | None = None,
    popart_options: Mapping[str, Any] | None = None,
    engine_options: Mapping[str, Any] | None = None,
) -> Model:
    """Open a file that `Model.save` wrote. The other arguments are those of `compile`.

    Each of `popart_options` and `engine_options` overrides the one of its name in the file.
    """
    given = loading_options(popart_options, engine_options)
    chosen = devices.choose(device, timeout, cache_dir)
    model = Model(loaded_with(path, given), chosen)
    chosen.announce()
    return model


def loading_options(
    popart_options: Mapping[str, Any] | None, engine_options: Mapping[str, Any] | None
) -> Options:
    return Options(
        popart_options={} if popart_options is None else popart_options,
        engine_options={} if engine_options is None else engine_options,
    )


def loaded_with(path: StrPath, given: Options) -> Executable:
    return with_overrides(archive.load(model_path(as_path(path), [".ipub"])), given)


def with_overrides(executable: Executable, given: Options) -> Executable:
    return replace(executable, options=overridden(executable.options, vars(given)))


def source_for(
    given: Any,
    options: Options,
    example_inputs: Any,
    input_shapes: Any,
    preprocess: Any,
    weightless: bool = False,
) -> Source:
    feeding = [output for output in options.state.values() if isinstance(output, str)]
    ends = (*options.outputs, *feeding) if options.outputs else ()
    source = open_source(
        given, example_inputs, input_shapes, tuple(dict.fromkeys(ends)), weightless=weightless
    )
    return source if preprocess is None else Preprocessed(source, preprocess)


def compile_known_shapes(source: Source, request: Request) -> tuple[Executable, Build | None]:
    """What can be compiled before any call, and the function that compiles the rest, if any."""
    request = settle(source, request)
    if (shapes := request.batching.known_shapes()) is not None:
        return build(source, request, shapes), None
    pool = ConstantPool()
    return uncompiled(source, request), lambda _, shapes: build(source, request, shapes, pool)
