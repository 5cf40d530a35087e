"""Read Paddle 3's program format, PIR, from its JSON."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from ipu_bridge import _native
from ipu_bridge.frontends.paddle.execution_order import names
from ipu_bridge.frontends.paddle.program import (
    MAX_NESTING,
    Block,
    GradientNote,
    MalformedProgram,
    Operation,
    Program,
    tensor_type,
)

_NEWEST_VERSION = 4
_NON_FINITE = {"INF": float("inf"), "-INF": float("-inf"), "NaN": float("nan")}
_NUMPY_DTYPE_NAMES = {"Undefined(ALL_DTYPE)": None}

# The operand that an in-place operator's first result overwrites, where it is not the first.
_OVERWRITTEN = {"assign_out_": 1, "where_": 1}
# These overwrite only statistics or random state, and only in training.
_KEEP_OPERANDS = (
    "batch_norm_",
    "sync_batch_norm_",
    "rnn",
    "fake_",
    "quantize_",
    "dequantize_",
    "moving_average_",
)


def read_pir(data: bytes) -> Program:
    try:
        document = json.loads(data)
        if document["base_code"]["magic"] != "pir":
            raise MalformedProgram("it is not marked as PIR")
        if (version := document["base_code"]["version"]) > _NEWEST_VERSION:
            raise MalformedProgram(
                f"its version is {version}; the newest known is {_NEWEST_VERSION}"
            )
        return _Reader().read(document["program"]["regions"][0]["blocks"][0])
    except json.JSONDecodeError as error:
        raise MalformedProgram(f"its JSON is truncated or damaged ({error})") from error
    except RecursionError:
        raise MalformedProgram("its JSON is nested too deeply") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MalformedProgram(
            f"its structure is not PIR's ({type(error).__name__}: {error})"
        ) from error


class _Reader:
    def __init__(self) -> None:
        self._program = Program()
        self._names: dict[int, str | list[str]] = {}  # by value id; a list for a list of tensors
        self._taken: Counter[str] = Counter()
        self._fetched: list[tuple[int, str, str]] = []
        self._with_gradient: set[str] = set()
        self._computes_gradients = False  # a file that was saved under no_grad never does
        self._notes: list[Operation] = []  # those that say what becomes of a gradient
        # Value ids that share a variable's memory: from `detach`, and those whose memory was
        # overwritten without a gradient while they had one.
        self._detached: set[int] = set()
        self._untracked: set[int] = set()
        self._depths: dict[str, int] = {}  # of the block that defines each variable
        self._retyped: dict[
            str, str
        ] = {}  # what a variable is called after, say, a reshape in place

    def read(self, block: Any) -> Program:
        program = self._program
        self._taken.update(
            op["A"][3] if op["#"] == "p" else _attributes(op)["name"]
            for op in block["ops"]
            if op["#"] in ("p", "1.data", "1.feed", "1.fetch")
        )
        program.main.operations = self._block(block, 0).operations
        if not self._computes_gradients:  # then its flags say nothing about the model
            for operation in self._notes:
                operation.gradient = None
        for _, name, variable in sorted(self._fetched):
            program.output_names.append(name)
            program.main.results.append(variable)
        return program

    def _block(self, source: Any, depth: int) -> Block:
        if depth > MAX_NESTING:
            raise MalformedProgram(f"its blocks nest more than {MAX_NESTING} deep")
        block = Block()
        for argument in source["args"]:
            block.arguments.append(
                self._tensor(argument["#"], argument["TT"], self._fresh("argument"))
            )
        self._depths.update(dict.fromkeys(block.arguments, depth))
        for op in source["ops"]:
            self._operation(op, block, depth)
        return block

    def _operation(self, op: Any, block: Block, depth: int) -> None:
        kind, program = op["#"], self._program
        if kind == "p":
            self._parameter(op)
            return
        attributes = _attributes(op)
        if kind == "1.share_data_":  # `detach`: one more name for the same memory
            self._names[op["O"][0]["%"]] = self._names[op["I"][0]["%"]]
            self._detached.add(op["O"][0]["%"])
            return
        inputs: list[Any] = [self._read(i["%"], block, depth) if i["%"] else None for i in op["I"]]
        if kind in ("1.data", "1.feed"):
            (result,) = op["O"]
            program.main.arguments.append(
                self._tensor(result["%"], result["TT"], attributes["name"])
            )
        elif kind == "1.fetch":
            self._fetched.append((attributes["col"], _text(attributes["name"]), _text(inputs[0])))
        elif kind == "2.yield":
            block.results = list(map(_text, inputs))
        elif kind == "0.combine":
            self._names[op["O"][0]["%"]] = list(map(_text, inputs))
        elif kind == "0.split":
            self._names.update(zip((result["%"] for result in op["O"]), inputs[0], strict=True))
            if "OA" in op:
                self._follow_gradient(inputs[0], inputs[0], op, block)
        elif kind == "0.slice":
            self._names[op["O"][0]["%"]] = inputs[0][attributes["index"]]
        elif kind != "0.shadow_output":
            if kind == "1.create_array":  # for a Python list, only the result says the dtype
                attributes["dtype"] = _dtype(op["O"][0]["TT"]["D"][0])
            op_type = kind.partition(".")[2].removesuffix("_")
            name = self._fresh(attributes.pop("struct_name", "/") + op_type)
            blocks = [self._block(r["blocks"][0], depth + 1) for r in op.get("regions", ())]
            outputs = [self._result(result, name, i) for i, result in enumerate(op["O"])]
            self._depths.update(dict.fromkeys(names(outputs), depth))
            operation = Operation(op_type, inputs, outputs, attributes, name, blocks)
            block.operations.append(operation)
            if kind.endswith("_") and not kind[2:].startswith(_KEEP_OPERANDS):
                target = op["I"][_OVERWRITTEN.get(kind[2:], 0)]["%"]
                self._follow_write(target, op)
                variable = self._current(self._names[target]) if target else None
                self._overwrite(operation, op["O"][0]["%"], variable, depth)
            self._return_writes(operation, depth)
            self._follow_gradient(inputs, operation.outputs, op, block)

    def _read(self, value_id: int, block: Block, depth: int) -> Any:
        """The variable that holds a value, or a copy that says what becomes of its gradient."""
        variable = self._current(self._names[value_id])
        is_detached = value_id in self._detached
        if not (is_detached or value_id in self._untracked) or not isinstance(variable, str):
            return variable
        copy = self._fresh(f"{variable}:read")
        self._depths[copy] = depth
        if kind := self._program.types.get(variable):
            self._program.types[copy] = kind
        if is_detached:
            block.operations.append(Operation("share_data", [variable], [copy], {}, copy))
        else:
            self._note(GradientNote.UNTRACKED, variable, copy, block)
            self._with_gradient.add(copy)
        return copy

    def _note(self, gradient: GradientNote, source: str, result: str, block: Block) -> None:
        self._notes.append(Operation("assign", [source], [result], {}, result, gradient=gradient))
        block.operations.append(self._notes[-1])

    def _follow_write(self, target: int, op: Any) -> None:
        """After a write through `detach` or under no_grad, a tensor keeps its old gradient."""
        variable, is_detached = self._names.get(target), target in self._detached
        has_gradient = isinstance(variable, str) and self._current(variable) in self._with_gradient
        if has_gradient and (is_detached or all(_stop_flags(op))):
            sharing = {value_id for value_id, name in self._names.items() if name == variable}
            self._untracked |= sharing - self._detached
            if not is_detached:
                self._untracked.add(op["O"][0]["%"])
        self._detached.discard(target)

    def _follow_gradient(self, inputs: Any, outputs: Any, op: Any, block: Block) -> None:
        """Stop the gradient at each float result that takes none, although an operand does."""
        flags = _stop_flags(op)
        if len(flags) != len(outputs):
            flags = [all(flags)] * len(outputs)
        self._computes_gradients |= not all(flags)
        has_gradient = not self._with_gradient.isdisjoint(names(inputs))
        for output, is_stopped in zip(outputs, flags, strict=True):
            for name in names([output]):
                if not is_stopped:
                    self._with_gradient.add(name)
                    continue
                self._with_gradient.discard(name)
                kind = self._program.types.get(name)
                if has_gradient and kind and kind.dtype.kind not in "biu":
                    self._note(GradientNote.STOPPED, name, name, block)

    def _current(self, variable: Any) -> Any:
        if isinstance(variable, list):
            return [self._current(part) for part in variable]
        while variable in self._retyped:
            variable = self._retyped[variable]
        return variable

    def _overwrite(self, operation: Operation, value_id: int, target: Any, depth: int) -> None:
        """The result has an id of its own, but later readers of the operand see it too."""
        result, types = operation.outputs[0], self._program.types
        if not isinstance(target, str) or not isinstance(result, str):
            return
        if types.get(target) == types.get(result):
            operation.outputs[0] = self._names[value_id] = target
        elif self._depths.get(target, 0) == depth:
            self._retyped[target] = result
        else:  # the declared type has to cover both
            before, after = types[target], types[result]
            if before.dtype != after.dtype or len(before.shape) != len(after.shape):
                raise MalformedProgram(
                    f"{operation.name} changes an outer variable's rank or dtype"
                )
            pairs = zip(before.shape, after.shape, strict=True)
            types[target] = before._replace(shape=tuple(a if a == b else -1 for a, b in pairs))
            operation.outputs[0] = self._names[value_id] = target

    def _return_writes(self, operation: Operation, depth: int) -> None:
        """Outer variables that a branch or loop overwrites become further results of it."""
        written = (n for b in operation.blocks for op in b.operations for n in names(op.outputs))
        outer = list(dict.fromkeys(n for n in written if self._depths.get(n, 0) <= depth))
        operation.outputs += outer
        for block in operation.blocks:
            block.results += outer
        if operation.type == "while":
            operation.inputs += outer
            operation.blocks[0].arguments += outer

    def _parameter(self, op: Any) -> None:
        name = self._tensor(op["O"]["%"], op["O"]["TT"], op["A"][3])
        persistable, stop_gradient, trainable = op["OA"]
        if not persistable:  # a recurrent layer's dropout state, which holds nothing
            self._names[op["O"]["%"]] = None  # type: ignore[assignment]
        else:
            self._program.parameters.append(name)
        if stop_gradient or not trainable:
            self._program.frozen.add(name)
        else:
            self._with_gradient.add(name)

    def _result(self, result: Any, name: str, index: int) -> str | list[str] | None:
        kind, name = result["TT"], self._fresh(f"{name}:{index}")
        if kind["#"] == "0.t_vec":
            parts = [self._tensor(0, item, f"{name}.{i}") for i, item in enumerate(kind["D"])]
            self._names[result["%"]] = parts
            return parts
        return self._tensor(result["%"], kind, name)

    def _tensor(self, value_id: int, kind: Any, name: str) -> str:
        self._names[value_id] = _text(name)
        if kind["#"] == "0.t_dtensor":
            element, shape = kind["D"][:2]
            self._program.types[name] = tensor_type(_dtype(element), shape)
        return name

    def _fresh(self, wish: str) -> str:
        name = wish
        while self._taken[name]:
            name = f"{wish}_{self._taken[wish]}"
            self._taken[wish] += 1
        self._taken[name] += 1
        return name


def _stop_flags(op: Any) -> list[bool]:
    """Each result's `stop_gradient`."""
    return list(_attributes({"A": op.get("OA", ())}).get("stop_gradient", [False]))


def _dtype(element: Any) -> str:
    return str(_native.convert_dtype(element["#"].removeprefix("0.t_"), "pir", "numpy"))


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError("a tensor's name was expected")
    return name


def _attributes(op: Any) -> dict[str, Any]:
    return {_text(attribute["N"]): _value(attribute["AT"]) for attribute in op["A"]}


def _value(tagged: Any) -> Any:
    """Widths are ignored: they differ between operators and between releases."""
    if "VD" in tagged:
        return _NON_FINITE[tagged["VD"]]
    kind, data = tagged["#"], tagged.get("D")
    numbers = data if isinstance(data, list) else [data]
    if any(type(number) is int and not -(2**63) <= number < 2**63 for number in numbers):
        raise ValueError("an integer attribute has more than 64 bits")
    if kind == "0.a_array":
        return [_value(item) for item in data]
    if kind == "1.a_scalar":
        return data[-1]
    return _NUMPY_DTYPE_NAMES.get(data, data) if kind == "1.a_dtype" else data
