"""The first pass: one walk over the source graph that writes it again in dialect operators.

Input shapes are fixed before it starts, and the builder folds as it goes. So every node meets
static shapes, shape arithmetic is already a constant, and control flow can be resolved in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import onnx_ir as ir
from onnx import defs

from ipu_bridge.base.dtypes import BF16, F16, F32, Array
from ipu_bridge.base.rule_arguments import argument_fault
from ipu_bridge.base.user_rules import find_user_rule
from ipu_bridge.dialect import marks, traversal
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import (
    absent,
    constant,
    dtype,
    new_absent,
    new_value,
    source_names,
    source_origins,
)
from ipu_bridge.errors import CompileError, InternalError, Problem, Refusal, Unsupported
from ipu_bridge.lowering import rules, schemas
from ipu_bridge.lowering.registry import MAX_NODES, Context, Item, NeedsConstant, Rule, find_rule
from ipu_bridge.lowering.trips import Trips
from ipu_bridge.lowering.user_operators import apply_user_rule

PRODUCER = "ipu_bridge"  # the producer_name of a lowered model
# ONNX Runtime's optimiser writes these in opsets from before ONNX defined them.
_BACKPORTED = frozenset(["LayerNormalization"])
_MAX_DEPTH = 64  # of functions and subgraphs inside each other


class _Abandoned(Exception):
    """A node or subgraph has no results because of a problem that is already recorded."""


@dataclass(frozen=True)
class _Scope:
    """The function or subgraph that is being inlined, or the main graph."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)  # of the enclosing function
    callers: tuple[Origin, ...] = ()
    prefix: str = ""  # of the names of nodes inside a function
    builtin: bool = False  # inside ONNX's definition of an operator, whose nodes the user never saw
    unchecked: bool = False  # made by a user's rule, so it may well be malformed
    depth: int = 0


class Sweep(Context):
    """Lowers source nodes into `graph`, and owns the map from source values to lowered ones.

    It goes on after a node is refused, so that one error can list every problem.
    """

    def __init__(self, source: ir.Model, graph: ir.Graph, strict: bool = False) -> None:
        super().__init__(graph)
        self._strict = strict
        self._source = source
        self._scope = _Scope(source.opset_imports)
        self._items: dict[ir.Value, Item] = {}
        self._unknown: set[ir.Value] = set()  # results of failed nodes whose types are unknown
        self._stand_ins: set[ir.Value] = set()  # typed placeholders for failed nodes' results
        self._problems: list[Problem] = []
        self._failed: set[ir.Node] = set()
        self._visits = 0
        self._chosen: set[ir.Value] = set()  # the outputs, which need not be the source's own
        self.seen: set[Origin] = set()
        self.layers: list[Layer] = []

    def run(self, bound: Mapping[ir.Value, ir.Value], outputs: Sequence[ir.Value]) -> list[Item]:
        """Lower what `outputs` need, given the values of the source's inputs."""
        self._items.update(bound)
        self._chosen.update(outputs)
        self.seen.update(o for node in self._source.graph for o in self._origins(node))
        nodes = traversal.needed_nodes(self._source.graph, outputs)
        for node in nodes:
            known = len(self._problems)
            self._visit(node)
            if len(self._problems) > known:
                self._failed.add(node)
            if self._visits > MAX_NODES:
                break
        if self._problems:
            way_out = traversal.cut_advice(nodes, self._failed, outputs, self._is_computed)
            raise CompileError([replace(p, way_out=p.way_out or way_out) for p in self._problems])
        return [self._lookup(value) for value in outputs]

    def wants(self, output: int) -> bool:
        chosen = not self._chosen.isdisjoint(self.node.outputs[output : output + 1])
        return chosen or super().wants(output)

    def call(self, body: ir.Graph, inputs: Sequence[Item]) -> list[Item]:
        return self._inline(body, inputs, replace(self._scope, callers=self.origins))

    def standard(
        self, op_type: str, opset: int, inputs: Sequence[Item], attrs: Sequence[ir.Attr], count: int
    ) -> list[Item]:
        given = {ir.Value(name=f"input{i}"): item for i, item in enumerate(inputs)}
        operands = [None if item is None else value for value, item in given.items()]
        results = [ir.Value(name=f"output{i}") for i in range(count)]
        node = ir.Node("", op_type, operands, attrs, outputs=results)
        scope = _Scope(
            {"": opset}, {}, self.origins, builtin=True, unchecked=True, depth=self._scope.depth
        )
        known = len(self._problems)
        try:
            return self._inline(ir.Graph(list(given), results, nodes=[node]), inputs, scope)
        except _Abandoned:
            problems, self._problems[known:] = self._problems[known:], []
            if not problems:
                raise Refusal("it needs the result of a node that cannot be compiled") from None
            raise Refusal(problems[0].cause, problems[0].way_out) from None

    @contextlib.contextmanager
    def attempt(self, body: ir.Graph, trips: Trips) -> Iterator[None]:
        outer, known = (self.graph, self.trips), len(self._problems)
        self.graph, self.trips = body, trips
        try:
            yield
        except _Abandoned:
            if self._visits > MAX_NODES:
                raise
            del self._problems[known:]
            raise Refusal("its body cannot be lowered once for all trips") from None
        finally:
            self.graph, self.trips = outer

    def _inline(self, body: ir.Graph, inputs: Sequence[Item], scope: _Scope) -> list[Item]:
        if scope.depth >= _MAX_DEPTH:
            raise Refusal(f"functions and subgraphs nest more than {_MAX_DEPTH} deep")
        for index, parameter in enumerate(body.inputs):
            self._items[parameter] = inputs[index] if index < len(inputs) else None
        outer = (self._scope, self.node, self.opset, self.origins)
        self._scope = replace(scope, depth=scope.depth + 1)
        known = len(self._problems)
        try:
            for node in traversal.needed_nodes(body, body.outputs):
                self._visit(node)
                if self._visits > MAX_NODES:
                    raise _Abandoned
        finally:
            self._scope, self.node, self.opset, self.origins = outer
        if len(self._problems) > known or self._unknown.intersection(body.outputs):
            raise _Abandoned
        return [self._lookup(value) for value in body.outputs]

    def _origins(self, node: ir.Node) -> tuple[Origin, ...]:
        return source_origins(node, self._scope.prefix)

    def _visit(self, node: ir.Node) -> None:
        scope = self._scope
        self.node, self.opset = node, scope.opsets.get(node.domain, 1)
        self.origins = scope.callers if scope.builtin else (*self._origins(node), *scope.callers)
        self.seen.add(self.origins[0])
        self._visits += 1
        try:
            if self._visits > MAX_NODES:
                raise Refusal(f"the model passes {MAX_NODES:,} nodes here, loops unrolled")
            is_pinned = marks.FULL_PRECISION.is_on(node)
            with self.full_precision() if is_pinned else contextlib.nullcontext():
                self._bind(node, self._lower(node))
        except _Abandoned:
            self._stand_in(node)
        except Refusal as refusal:
            self._record(refusal)
            self._stand_in(node)
        except InternalError:  # from a node in this one's subgraph or function
            raise
        except MemoryError:
            self._record(Refusal("the host has too little memory to compile it"))
            self._stand_in(node)
        except Exception as error:
            self._assign_blame(node, error)
            self._stand_in(node)

    def _assign_blame(self, node: ir.Node, error: Exception) -> None:
        """Record that the node is malformed or, if it is valid, raise the error as our own bug.

        Rules assume a valid node, so validity is checked only after one has crashed.
        """
        rule = find_rule(node.domain, node.op_type, self.opset)
        if fault := self._fault(node, rule):
            self._record(Refusal(f"it is malformed: {fault}"))
        elif not self._may_meet_wrong_types:
            culprit = f"The rule {rule.name}" if rule else "Lowering"
            name, op_type = self.origins[0]
            raise InternalError(f"{culprit} failed on {op_type} {name!r}", error) from error

    @property
    def _may_meet_wrong_types(self) -> bool:
        """After a failure, a rule may get a stand-in whose type the source declared wrongly."""
        return bool(self._problems)

    def _fault(self, node: ir.Node, rule: Rule | None) -> str | None:
        """What makes the node invalid, given the inputs that it really has."""
        inputs = [None if value is None else self._items.get(value) for value in node.inputs]
        attrs = self._attributes(node)
        if definition := schemas.schema(node.domain, node.op_type, self.opset):
            captured = {v.name: self._lookup(v) for v in self._captured(node) if v.name}
            opsets = self._scope.opsets
            if fault := schemas.schema_fault(definition, opsets, node, inputs, attrs, captured):
                return fault
        if rule is None:
            return None
        decoded = {name: self._decoded(attribute) for name, attribute in attrs.items()}
        return argument_fault(rule.function, self._inputs(node), decoded)

    def _captured(self, node: ir.Node) -> list[ir.Value]:
        """The values from outside the node that it or its subgraphs read."""
        bodies = {g for body in traversal.subgraphs(node) for g in (body, *body.subgraphs())}
        outer = (value for value in traversal.reads(node) if value.graph not in bodies)
        return [v for v in outer if v in self._items or v.const_value is not None]

    def _lower(self, node: ir.Node) -> Sequence[Item]:
        own = find_user_rule(node.domain, node.op_type, self.opset)
        if own and not self._scope.builtin:
            if self._unknown.intersection(node.inputs):
                raise _Abandoned
            decoded = {name: self._decoded(a) for name, a in self._attributes(node).items()}
            return apply_user_rule(own, self, self._inputs(node), decoded)
        function = self._source.functions.get(node.op_identifier())
        rule = find_rule(node.domain, node.op_type, self.opset)
        definition = schemas.schema(node.domain, node.op_type, self.opset)
        is_extension = rule and (
            node.op_type in _BACKPORTED or not defs.has(node.op_type, node.domain)
        )
        if function is None and not (definition or is_extension):
            domain = node.domain or "ai.onnx"
            raise Unsupported(f"opset {self.opset} of {domain} has no such operator")
        if self._unknown.intersection(node.inputs):
            if function is None and not (
                rule or (definition and schemas.has_function_body(definition))
            ):
                raise rules.no_rule(node.op_type)
            raise _Abandoned
        inputs, attrs = self._inputs(node), self._attributes(node)
        if function is not None:
            prefix = f"{self.origins[0].name}/"
            return self._call_function(function, inputs, attrs, prefix=prefix)
        checks = self._scope.unchecked or (self._strict and not self._scope.builtin)
        if checks and (fault := self._fault(node, rule)):
            raise Refusal(f"it is malformed: {fault}")
        if marks.STOPS_GRADIENT.get(node) and self.training and not self.training.evaluating:
            (x,) = inputs  # such a node is an Identity
            if isinstance(x, ir.Value) and constant(x) is None:
                return [self.op("Detach", x)]
        if rule:
            return rule.apply(self, inputs, {k: self._decoded(a) for k, a in attrs.items()})
        return self._by_definition(cast(defs.OpSchema, definition), inputs, attrs)

    def _by_definition(
        self, definition: defs.OpSchema, inputs: Sequence[Any], attrs: Mapping[str, ir.Attr]
    ) -> Sequence[Item]:
        """Lower an operator that has no rule, by ONNX's function body or by folding constants."""
        node = self.node
        if any(isinstance(item, list) for item in inputs):
            raise rules.no_rule(node.op_type)
        if body := schemas.function_body(definition, self.opset, node, inputs, attrs):
            return self._call_function(body, inputs, attrs, builtin=True)
        if node.op_type in rules.RANDOM or any(v and constant(v) is None for v in inputs):
            raise rules.no_rule(node.op_type)
        for element, shape in filter(None, schemas.result_types(definition, node, inputs, attrs)):
            self.reserve(shape, element)
        results = schemas.run_on_constants(definition, node, inputs, attrs)
        return [None if data is None else self.const(_widened(data)) for data in results]

    def _call_function(
        self,
        function: ir.Function,
        inputs: Sequence[Item],
        attrs: Mapping[str, ir.Attr],
        **scope: Any,
    ) -> list[Item]:
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        opsets = {**self._scope.opsets, **function.opset_imports}
        inner = _Scope(
            opsets, {**defaults, **attrs}, self.origins, depth=self._scope.depth, **scope
        )
        return self._inline(function.graph, inputs, inner)

    def _inputs(self, node: ir.Node) -> list[Item]:
        inputs = [None if value is None else self._lookup(value) for value in node.inputs]
        while inputs and node.inputs[len(inputs) - 1] is None:
            inputs.pop()
        return inputs

    def _lookup(self, value: ir.Value) -> Item:
        if value not in self._items:
            if value.const_value is None:
                raise Refusal(f"nothing produces its input {value.name!r}")
            if (tensor := absent(value)) is not None:
                held = (
                    tensor.as_type(F32) if tensor.dtype == ir.DataType.BFLOAT16 else tensor.copy()
                )
                self._items[value] = new_absent(held, value.name)
            else:
                data = _widened(value.const_value.numpy())
                self._items[value] = self._initializer(value.name, data)
        return self._items[value]

    def _initializer(self, name: str | None, data: Array) -> ir.Value:
        if self.training is None or name not in self.training.variables:
            return self.const(data, name=name)
        as_stored = data.dtype == F16 and not self.training.master_weights
        variable = self.const(data, None if as_stored else F32, name)
        marks.TRAINABLE.set(variable, name or "")
        return self.cast(variable, data.dtype)

    def _attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        found = {}
        for name, attribute in node.attributes.items():
            reference = attribute.ref_attr_name
            given = attribute if reference is None else self._scope.arguments.get(reference)
            if given is not None and not name.startswith("__"):
                found[name] = given
        return found

    def _decoded(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.TENSOR:
            return _widened(attribute.as_tensor().numpy())
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value

    def _bind(self, node: ir.Node, results: Sequence[Item]) -> None:
        """Record a node's lowered results, with their source names and layers."""
        if any(map(self.wants, range(len(results), len(node.outputs)))):
            raise Unsupported(f"only its first {len(results)} result(s) can be computed")
        name, op_type = self.origins[0]
        for value, item in zip(node.outputs, results, strict=False):
            self._items[value] = item
            self._unknown.discard(value)
            if isinstance(item, ir.Value) and value.name and not self._scope.depth:
                source_names(item).append(value.name)
                if not marks.SCRATCH.is_on(value):
                    repeated = self.layers and self.layers[-1].name == name
                    label = value.name if repeated or value.index() else name
                    self.layers.append(Layer(label, op_type, value.name, dtype(item).name))

    def _is_computed(self, value: ir.Value) -> bool:
        item = self._items.get(value)
        return isinstance(item, ir.Value) and item.producer() is not None

    def _record(self, refusal: Refusal) -> None:
        way_out, names = refusal.way_out, []
        if isinstance(refusal, NeedsConstant):
            leaves = traversal.run_time_leaves(refusal.value)
            if leaves & self._stand_ins:
                return
            names = sorted(value.name or "" for value in leaves)
            way_out = f"Give the values of the inputs {names} with constant_inputs=."
        self._problems.append(Problem(*self.origins[0], refusal.cause, way_out, tuple(names)))

    def _stand_in(self, node: ir.Node) -> None:
        """Give a failed node's results their types, so that the nodes after it are checked too."""
        types = [schemas.static_type(value) for value in node.outputs]
        definition = schemas.schema(node.domain, node.op_type, self.opset)
        inputs: list[Any] = [self._items.get(value) if value else None for value in node.inputs]
        typed = all(isinstance(i, ir.Value) for i, v in zip(inputs, node.inputs, strict=True) if v)
        if definition and typed and not traversal.subgraphs(node):
            found = schemas.result_types(definition, node, inputs, self._attributes(node))
            types = [inferred or declared for inferred, declared in zip(found, types, strict=True)]
        for value, kind in zip(node.outputs, types, strict=True):
            if kind is None:
                self._unknown.add(value)
                self._items.pop(value, None)
            else:
                self._items[value] = stand_in = new_value(*kind)
                self._stand_ins.add(stand_in)


def _widened(data: Array) -> Array:
    """Convert bfloat16, which the device lacks, to float32, which holds all its values."""
    return data.astype(F32) if data.dtype == BF16 else data
