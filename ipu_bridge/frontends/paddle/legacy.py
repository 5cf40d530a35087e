"""Read the program format of Paddle 1 and 2, a protobuf, into PIR's vocabulary."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from ipu_bridge import _native
from ipu_bridge.frontends.paddle import rules  # noqa: F401 (it declares the legacy forms)
from ipu_bridge.frontends.paddle.legacy_control_flow import Branches, loop
from ipu_bridge.frontends.paddle.messages import ProgramDesc
from ipu_bridge.frontends.paddle.program import (
    MAX_NESTING,
    Block,
    Literal,
    MalformedProgram,
    Operand,
    Operation,
    Program,
    tensor_type,
)
from ipu_bridge.frontends.paddle.registry import LEGACY_FORMS, LegacyForm

_DENSE_TENSOR, _TENSOR_ARRAY = 7, 13
# The field that holds an attribute's value, by its type code.
_FIELDS = [
    "i",
    "f",
    "s",
    "ints",
    "floats",
    "strings",
    "b",
    "bools",
    "block_idx",
    "l",
    "blocks_idx",
    "longs",
    "float64s",
    "var_name",
    "vars_name",
    "float64",
    "scalar",
    "scalars",
]
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}

# Settings of CPU and GPU kernels, harmless at these values only.
_INERT_AT = {
    "fuse_activation": "",
    "fuse_alpha": 0,
    "fuse_beta": 0,
    "fuse_brelu": False,
    "fuse_relu": False,
    "fuse_relu_before_depthwise_conv": False,
    "fuse_residual_connection": False,
    "fuse_with_relu": False,
    "use_addto": False,
    "head_number": 1,
    **{
        f"fused_{kind}_{slot}": []
        for kind in ("reshape", "transpose")
        for slot in ("X", "Y", "Out")
    },
}


@dataclass
class _Slots:
    """A legacy operator as the file has it."""

    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attributes: dict[str, Any]
    variable_attributes: set[str]  # those whose value names variables


def read_legacy(data: bytes) -> Program:
    try:
        return _Reader(ProgramDesc.FromString(data)).read()
    except DecodeError as error:
        raise MalformedProgram("it is truncated, damaged or of another format") from error
    except (LookupError, TypeError, ValueError) as error:
        raise MalformedProgram(
            f"its structure is broken ({type(error).__name__}: {error})"
        ) from error


class _Reader:
    def __init__(self, description: Any) -> None:
        self._blocks = description.blocks
        self._program = Program()
        self._unread = set(range(len(self._blocks)))
        self._elements: dict[str, str] = {}  # for each tensor array, a variable written to it

    def read(self) -> Program:
        program = self._program
        for block in self._blocks:
            for variable in block.vars:
                self._variable(variable)
        program.main = self._block(0, 0)
        for op_type, side, names in (
            ("feed", "Out", program.main.arguments),
            ("fetch", "X", program.main.results),
        ):
            ports = [_slots(op) for op in self._blocks[0].ops if op.type == op_type]
            ports.sort(key=lambda port: port.attributes["col"])
            names += [(port.inputs | port.outputs)[side][0] for port in ports]
        program.output_names = list(program.main.results)
        return program

    def _variable(self, variable: Any) -> None:
        if variable.type.type != _DENSE_TENSOR:
            return
        name, tensor = _text(variable.name), variable.type.dense_tensor.tensor
        dtype = _native.convert_dtype(tensor.data_type, "paddle", "numpy")
        self._program.types.setdefault(name, tensor_type(str(dtype), tensor.dims))
        if variable.persistable:
            self._program.parameters.append(name)
            if variable.stop_gradient and not variable.is_parameter:
                self._program.frozen.add(name)

    def _block(self, index: int, depth: int) -> Block:
        if index not in self._unread or depth > MAX_NESTING:
            raise MalformedProgram(f"block {index} is missing, used twice or nested too deeply")
        self._unread.remove(index)
        block = Block()
        branches = Branches(block.operations)
        for op in map(_slots, self._blocks[index].ops):
            written = op.outputs.get("Out", [])
            name = written[0] if written else op.type
            if op.type == "write_to_array":
                op.inputs["Array"], self._elements[name] = written, op.inputs["X"][0]
            elif op.type == "fake_channel_wise_quantize_abs_max" and op.attributes.get("is_test"):
                op.inputs["InScale"] = op.outputs["OutScale"]  # it reads what training left there
            if op.type == "while":
                body = self._block(op.attributes["sub_block"], depth + 1)
                block.operations.append(loop(name, op.inputs["Condition"][0], written, body))
            elif op.type == "conditional_block" and op.attributes["is_scalar_condition"]:
                body = self._block(op.attributes["sub_block"], depth + 1)
                branches.conditional(name, op.inputs["Cond"][0], written, body)
            elif op.type == "pylayer":
                body = self._block(op.attributes["blocks"][0], depth + 1)
                body.results = list(written)
                block.operations.append(Operation("pylayer", [], list(written), {}, name, [body]))
            elif op.type == "select_input" and len(op.inputs["X"]) == 2:
                otherwise, then = op.inputs["X"]
                branches.select(name, op.inputs["Mask"][0], otherwise, then, written[0])
            elif op.type not in ("feed", "fetch"):
                block.operations.append(_operation(op))
        arrays = (_text(v.name) for v in self._blocks[index].vars if v.type.type == _TENSOR_ARRAY)
        block.operations[:0] = [self._empty_array(a) for a in arrays if a in self._elements]
        return block

    def _empty_array(self, name: str) -> Operation:
        """No operator makes one: it is empty when its block starts."""
        element = self._program.types[self._elements[name]].dtype
        return Operation("create_array", [], [name], {"dtype": element.name}, name)


def _text(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")


def _slots(op: Any) -> _Slots:
    inputs, outputs = (
        {_text(s.parameter): list(map(_text, s.arguments)) for s in side if s.arguments}
        for side in (op.inputs, op.outputs)
    )
    attributes = {_text(a.name): _value(a) for a in op.attrs}
    variable = {a.name for a in op.attrs if _FIELDS[a.type] in ("var_name", "vars_name")}
    return _Slots(_text(op.type), inputs, outputs, attributes, variable)


def _value(attribute: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, str | bytes):
            return _text(item)
        return item if isinstance(item, int | float) else getattr(item, _SCALAR_FIELDS[item.type])

    field = _FIELDS[attribute.type]
    value = getattr(attribute, field)
    repeated = attribute.DESCRIPTOR.fields_by_name[field].is_repeated
    return [plain(item) for item in value] if repeated else plain(value)


def _operation(op: _Slots) -> Operation:
    scope = str(op.attributes.get("op_namescope", "/")).removesuffix("/")
    written = [name for names in op.outputs.values() for name in names]
    form = LEGACY_FORMS.get(op.type)
    first = (
        op.outputs.get(form.results[0].rstrip("*"), written) if form and form.results else written
    )
    name = f"{scope}/{first[0]}".lstrip("/") if first else op.type
    if form is None:
        read: list[Operand] = [name for names in op.inputs.values() for name in names]
        return Operation(f"legacy {op.type}", read, list(written), dict(op.attributes), name)
    inputs = [_operand(op, word) for word in form.operands if not word.startswith("-")]
    outputs = [_filled(op.outputs, word) for word in form.results]
    return Operation(form.op_type, inputs, outputs, _keywords(op, form), name)


def _filled(slots: dict[str, list[str]], word: str) -> str | list[str] | None:
    names = slots.get(word.rstrip("*"))
    return names if names is None or word.endswith("*") else names[0]


def _operand(op: _Slots, word: str) -> Operand:
    for choice in word.split("|"):
        if not choice.startswith("@"):
            if found := _filled(op.inputs, choice):
                return found
        elif choice[1:] in op.attributes:
            value = op.attributes[choice[1:]]
            return value if choice[1:] in op.variable_attributes else Literal(value)
    return None


def _keywords(op: _Slots, form: LegacyForm) -> dict[str, Any]:
    """What is left for the rule. It refuses the unknown, so unread slots are added too."""
    read = {choice.strip("*-") for word in form.operands for choice in word.split("|")}
    keywords = {f"input {slot}": names for slot, names in op.inputs.items() if slot not in read}
    for name, value in op.attributes.items():
        keyword = form.renamed.get(name, name)
        inert = name in _INERT_AT and _INERT_AT[name] == value
        if keyword is None or f"@{name}" in read or inert:
            continue
        if value != [] or keyword not in keywords:  # several typed lists may share a keyword
            keywords[f"variable {name}" if name in op.variable_attributes else keyword] = value
    return keywords
