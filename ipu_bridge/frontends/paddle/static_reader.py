"""Read a `paddle.static.Program` in memory, with the scope that holds its weights."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.paddle.execution_order import ExecutionOrder, names
from ipu_bridge.frontends.paddle.legacy import read_legacy
from ipu_bridge.frontends.paddle.pir import read_pir
from ipu_bridge.frontends.paddle.program import Block, Program, TensorType
from ipu_bridge.frontends.paddle.reader import SavedModel, blaming
from ipu_bridge.frontends.paddle.static_program import StaticProgram

_LABEL = "The static program"


def load(static: StaticProgram, ends: Sequence[str]) -> SavedModel:
    """What the results need of the program, with copies of its weights. It is left as it was."""
    with blaming(_LABEL):
        is_pir = isinstance(static.program, paddle.pir.Program)
        program = _from_pir(static) if is_pir else _from_legacy(static)
    if unknown := [name for name in ends if name not in program.types]:
        raise OptionError(f"outputs: the program has no variable named {unknown[0]!r}.")
    main = Block([], program.main.operations, list(ends) or program.main.results)
    if not main.results:
        raise OptionError("A static program has no results of its own. Give them as outputs=[...].")
    needed = _read_before_written(main)
    program.main.arguments = [name for name in program.main.arguments if name in needed]
    program.parameters = [name for name in program.parameters if name in needed]
    weights = {n: _weight(static.scope, n, program.types[n]) for n in program.parameters}
    return SavedModel(program, weights, _LABEL)


def _from_pir(static: StaticProgram) -> Program:
    """Not by `save_inference_model`, which can drop a last `x + 1`."""
    mapping = paddle.pir.IrMapping()
    copy = static.program.clone(mapping)
    block = copy.global_block()
    if static.results:
        for op in block.ops:
            if op.name() == "pd_op.fetch":
                block.remove_op(op)
    with paddle.pir.core.program_guard(copy):
        for index, result in enumerate(static.results):
            if not (isinstance(result, paddle.pir.Value) and mapping.has(result)):
                raise _not_a_variable(index)
            paddle._pir_ops.fetch(mapping.look_up(result), f"fetch_name_{index}", index)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.json")
        paddle.core.serialize_pir_program(copy, str(path), True, False, True)
        program = read_pir(path.read_bytes())
    for op in block.ops:
        if op.name() == "pd_op.data" and op.result(0).persistable:  # a global variable
            name = op.attrs()["name"]
            program.main.arguments.remove(name)
            program.parameters.append(name)
            program.frozen.add(name)
    return program


def _from_legacy(static: StaticProgram) -> Program:
    program = read_legacy(static.program.desc.serialize_to_string())
    if not program.main.arguments:
        variables = static.program.global_block().vars
        program.main.arguments = [name for name, v in variables.items() if v.is_data]
    for index, result in enumerate(static.results):
        if getattr(getattr(result, "block", None), "program", None) is not static.program:
            raise _not_a_variable(index)
    if static.results:
        program.output_names = [result.name for result in static.results]
        program.main.results = list(program.output_names)
    return program


def _not_a_variable(index: int) -> OptionError:
    return OptionError(
        f"outputs[{index}] is not a variable of this program. Give only variables, or only names."
    )


def _read_before_written(main: Block) -> set[str]:
    order, needed = ExecutionOrder(main), set(main.results)
    for operation in reversed(order.needed(main)):
        needed.difference_update(names(operation.outputs))
        needed.update(order.reads(operation))
    return needed


def _weight(scope: Any, name: str, expected: TensorType) -> Array:
    variable = scope.find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        raise OptionError(
            f"The scope has no value for the parameter {name!r}. Run the startup program or load "
            "the weights first, or give another scope as (program, scope)."
        )
    data = np.array(variable.get_tensor())
    if data.dtype == np.uint16:  # how Paddle gives bfloat16
        data = data.view(expected.dtype)
    if (data.dtype, data.shape) != expected:
        raise OptionError(
            f"The scope's {name!r} is {data.dtype} {data.shape}, but the program expects "
            f"{expected.dtype} {expected.shape}."
        )
    return data
