"""Capture a live `torch.nn.Module` with torch's own ONNX exporter."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.live import last_line, named_examples, split_arguments
from ipu_bridge.frontends.onnx import reader


def capture(module: Any, example_inputs: Any, input_shapes: Any) -> ir.Model:
    examples = named_examples(module.forward, example_inputs, input_shapes)
    to_torch = from_numpy_like(torch.zeros(()))
    args, kwargs = split_arguments(module.forward, {n: to_torch(a) for n, a in examples.items()})
    modes = [(part, part.training) for part in module.modules()]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        try:
            module.eval()
            torch.onnx.export(
                module,
                tuple(args),
                path,
                kwargs=kwargs,
                input_names=list(examples),
                dynamo=True,
                verbose=False,
            )
        except Exception as error:  # the user's own code runs here
            cause = f"torch.onnx.export cannot export it ({last_line(error)})"
            way_out = "The exporter needs the `torch` extra, and a forward that torch.export takes."
            raise CompileError(
                [Problem(type(module).__name__, "module", cause, way_out)]
            ) from error
        finally:
            for part, training in modes:
                part.training = training
        return reader.from_file(path)
