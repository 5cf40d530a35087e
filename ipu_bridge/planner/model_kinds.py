"""The kind of a model, judged from its graph. The planner's errors differ by kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ipu_bridge.dialect.operators import OPERATORS, KernelKind
from ipu_bridge.planner.kernels import Kernel, Loop, Product
from ipu_bridge.planner.steps import Step

KINDS = ("convolutional", "transformer", "recurrent", "other")
_BY_KERNEL = {
    KernelKind.CONVOLUTION: "convolutional",
    KernelKind.TRANSPOSED_CONVOLUTION: "convolutional",
    KernelKind.RECURRENT: "recurrent",
    KernelKind.LOOP: "recurrent",
}
_PASSED_THROUGH = (KernelKind.VIEW, KernelKind.MAP, KernelKind.RANDOM)


def model_kind(steps: Iterable[Step]) -> str:
    """The kind that has most of the multiplications. Plain products need attention to have one."""
    forward = [step for step in steps if not step.is_backward]
    plain = "transformer" if any(_attends(step.node) for step in forward) else "other"
    work: Counter[str] = Counter()
    for step in forward:
        work[_BY_KERNEL.get(_kernel(step.node), plain)] += sum(_multiplications(step.kernels))
    return work.most_common(1)[0][0] if work.total() else "other"


def _kernel(node: ir.Node) -> KernelKind:
    return OPERATORS[node.op_type].kernel


def _multiplications(kernels: Iterable[Kernel]) -> Iterator[int]:
    for kernel in kernels:
        if isinstance(kernel, Product):
            yield kernel.groups * kernel.rows * kernel.depth * kernel.columns
        elif isinstance(kernel, Loop):
            yield kernel.times * sum(_multiplications(kernel.body))


def _attends(node: ir.Node) -> bool:
    """Whether this is a softmax whose results weigh the rows of a matrix."""
    waiting = [node] if _kernel(node) is KernelKind.SOFTMAX else []
    seen = set(waiting)
    while waiting:
        for reader in waiting.pop().successors():
            if reader in seen or reader.graph is not node.graph:
                continue
            if _kernel(reader) is KernelKind.MATRIX_PRODUCT:
                return True
            if _kernel(reader) in _PASSED_THROUGH:
                seen.add(reader)
                waiting.append(reader)
    return False
