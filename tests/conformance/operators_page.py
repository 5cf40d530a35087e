"""Write docs/operators.md from the rule registries and the node tests' results."""

import importlib
import textwrap
from collections import Counter
from pathlib import Path

import onnx
from onnx import defs

from ipu_bridge.frontends.paddle import registry as paddle
from ipu_bridge.lowering import rules, schemas
from ipu_bridge.lowering.registry import RULES
from tests.conformance.cases import (
    ERROR_MARGIN,
    INEXACT_REFERENCE,
    in_scope,
    listed_inexact,
    listed_refusals,
)

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
COMMAND = "python -m tests.conformance.operators_page"

_TEMPLATE = '''\
# Operators

<!-- Generated. To update: {command} -->

This page lists the [ONNX](#onnx) and [Paddle](#paddle) operators that compile. To see whether one
runs on the device, compile it with `host_fallback=False`. If it does not, the error says why.

```python
import onnx.parser

import ipu_bridge

source = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20]>
    example (float[4] x) => (int64[1, ?] where) {{
        y = Gelu(x)
        where = NonZero(y)
    }}""")
try:
    ipu_bridge.compile(source, host_fallback=False)
except ipu_bridge.CompileError as error:
    print([problem.op_type for problem in error.problems])  # ['NonZero']
```

By default such a node [runs on the host](host.md) instead. You can also write
[a rule of your own](custom_operators.md) for an operator.

## ONNX

Of ONNX {version}'s {total:,} node tests in scope, **{passed:,} pass ({share:.1%})** on the
simulator, at their own tolerances and with exact shapes and dtypes. {refused} are refused,
{inexact} are inexact, and {noisy} expect values that are themselves inexact; all are listed below.

A test is in scope if its tensors are bool, integer, fp16, fp32 or fp64, and its shapes do not
depend on the data. Tests of random-number, training and `ai.onnx.ml` operators are left out.

An operator is lowered by a rule, or else by the function body that ONNX gives it. Its count of
tests includes the variants in which ONNX has expanded that body. Some forms of a listed operator
have no static shape, such as Compress with a run-time condition. Those run on the host.

| Operator | Lowered by | Tests passed |
|---|---|---|
{supported}

### ONNX Runtime's operators

The `com.microsoft` rules above, and `LayerNormalization` before opset 17, cover what ONNX Runtime's
optimisers (up to the extended level) and quantisers write. They follow its CPU kernels, and are
tested against them on the simulator. Weights of 2, 4 and 8 bits
[stay that small on the device](precision.md#weights-of-8-and-4-bits).

- `Attention`, `QAttention` and `MultiHeadAttention` have no `do_rotary`, 4-D mask, packed query and
  key, or buffer shared by past and present.
- `GroupQueryAttention` needs `total_sequence_length` when compiling. It has no `position_ids`, head
  sinks, smooth softmax, norms or quantised cache.
- `MatMulNBits` has no `g_idx`. It never rounds its input, which `accuracy_level=4` would allow.
- `DynamicQuantizeLSTM` does not round its hidden state to 8 bits at each step. Its test allows 1%
  of the largest value for that.

Expect small differences from ONNX Runtime where activations are quantised. A change in a float's
last digit can move a value by one level, and later layers amplify that. ONNX Runtime's own results
change in this way with its optimisation level. On a CPU without VNNI, its products of unsigned and
signed bytes can also saturate at 16 bits, which does not happen here.

### Operators that stay on the host

These operators have no rule, and neither have `ai.onnx.ml` and the training operators. They
[run on the host](host.md). If all the inputs of one are constant and it is not random, it is
evaluated once, while compiling.

| Operators | Why |
|---|---|
{unsupported}

### Node tests that do not pass

| Tests | Why |
|---|---|
{refusals}

### Node tests that are inexact

These miss their tolerance because they run on PopART's own kernels, which serve real models better
than a longer formula would. The error is the largest absolute difference from the expected values,
on the simulator. A test fails if an error grows to more than {margin} times the figure here.

{errors}

### The `onnx.backend` interface

`ipu_bridge.onnx_backend` has `prepare`, `run_model` and `run_node`, and can be handed to
`onnx.backend.test.BackendTest`. The device `"CPU"` is the simulator and `"IPU"` is hardware. Other
keywords go to `ipu_bridge.compile`.

```python
import numpy as np
from onnx import helper

from ipu_bridge import onnx_backend

node = helper.make_node("Reshape", ["x", "shape"], ["y"])
(y,) = onnx_backend.run_node(node, [np.zeros(6, np.float32), np.array([2, 3])])
assert y.shape == (2, 3)
```

An input that decides a shape, as `shape` does here, is bound when compiling, and a new value
compiles again. With `ipu_bridge.compile`, give such inputs as `constant_inputs=`.

## Paddle

These {paddle_count} operators of [Paddle 3](paddle.md) are supported, listed by their names in PIR:

{paddle}

So are these {legacy_count} operators of legacy programs, which Paddle 2 writes:

{legacy}
'''


def subject(name):
    """The operator that a case is about: an expanded variant takes its original's."""
    case = in_scope().get(name.partition("_expanded")[0], in_scope()[name])
    return case.model.graph.node[-1].op_type


def _ways():
    """How each operator is lowered; None if it is not."""
    ways = {
        (s.domain, s.name): "function body" if schemas.has_function_body(s) else None
        for s in defs.get_all_schemas()
        if s.domain in ("", "ai.onnx.preview")
    }
    ways |= dict.fromkeys(RULES, "rule")
    return ways | {("", name): None for name in rules.RANDOM}


def _rows(reasons):
    """A row for each reason, with the names that share it."""
    grouped = {}
    for name, reason in sorted(reasons.items()):
        grouped.setdefault(reason, []).append(f"`{name}`")
    return "\n".join(f"| {', '.join(names)} | {reason} |" for reason, names in grouped.items())


def _error_tables(inexact):
    """A table for each reason, with a row for the cases that share an error."""
    grouped = {}
    for name, (reason, error) in inexact.items():
        grouped.setdefault(reason, {})[name] = f"{error:.1e}"
    return "\n\n".join(
        f"{reason}:\n\n| Tests | Error |\n|---|---|\n{_rows(errors)}"
        for reason, errors in grouped.items()
    )


def _paragraph(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def render():
    importlib.import_module("ipu_bridge.frontends.paddle.rules")
    refusals, ways = listed_refusals(), _ways()
    noise = "the expected values are outside their tolerance of the float64 result; ours are inside"
    failing = refusals | dict.fromkeys(INEXACT_REFERENCE, noise)
    inexact = listed_inexact()
    tested = Counter(map(subject, in_scope()))
    passed = tested - Counter(map(subject, [*failing, *inexact]))

    def row(domain, name):
        is_tested = tested[name] and defs.has(name, domain)
        count = f"{passed[name]} of {tested[name]}" if is_tested else ""
        return f"| {domain}{'.' * bool(domain)}{name} | {ways[domain, name]} | {count} |"

    return _TEMPLATE.format(
        command=COMMAND,
        version=".".join(onnx.__version__.split(".")[:2]),
        total=tested.total(),
        passed=passed.total(),
        share=passed.total() / tested.total(),
        refused=len(refusals),
        inexact=len(inexact),
        noisy=len(INEXACT_REFERENCE),
        margin=ERROR_MARGIN,
        errors=_error_tables(inexact),
        supported="\n".join(row(*key) for key in sorted(ways) if ways[key]),
        unsupported=_rows({n: rules.no_rule(n).cause for (_, n), way in ways.items() if not way}),
        refusals=_rows(failing),
        paddle_count=len(paddle.RULES),
        paddle=_paragraph(paddle.RULES),
        legacy_count=len(paddle.LEGACY_FORMS),
        legacy=_paragraph(paddle.LEGACY_FORMS),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
