"""Try, in torch, whether padding a graph's inputs to their buckets leaves its results alone.

`compile` computes on the padding and says so. Here a call must give what the module would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ipu_bridge.compat.torch_compile.options import BackendOptions

Tensors = Mapping[str, Any]
Places = Mapping[tuple[str, int], int]  # an input's name and axis, with its key in `buckets`
_TOLERANCE = 1e-4  # of a result's largest value
_ROUNDING_STEPS = 4  # the least tolerance, in units of the dtype's precision


def padding_fault(
    module: Callable[..., Any], inputs: Tensors, places: Places, options: BackendOptions
) -> str | None:
    """How the padding shows, or None if it did not."""
    largest = {place: options.buckets[key][-1] for place, key in places.items()}
    has_tried = False
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for probe in _probes(inputs, largest):
            try:
                expected = module(**probe)
            except Exception:  # the graph was traced for the call, and need not take a probe
                continue
            try:
                padded = module(**_resized(probe, largest, options.pad_value))
            except Exception as error:
                cause = str(error).partition("\n")[0]
                return f"the graph fails at the largest bucket ({cause})"
            if not all(map(_begins_with, padded, expected)):
                return "padding changes the results"
            has_tried |= any(probe[name].shape[axis] < n for (name, axis), n in largest.items())
    return None if has_tried else "the graph takes no shorter input to try the padding on"


def _probes(inputs: Tensors, largest: Mapping[tuple[str, int], int]) -> Iterator[Tensors]:
    """The call and its first half, and that half with values on each side of the padding's."""
    sizes = {(name, axis): min(inputs[name].shape[axis], n) for (name, axis), n in largest.items()}
    yield _resized(inputs, sizes)
    half = _resized(inputs, {place: max(2, size // 2) for place, size in sizes.items()})
    yield half
    varying = [name for name, x in half.items() if x.is_floating_point() and not _may_be_mask(x)]
    generator = torch.Generator().manual_seed(0)
    for sign in (1, -1) if varying else ():
        noise = {name: torch.rand(half[name].shape, generator=generator) for name in varying}
        yield half | {name: sign * (1 + x).to(half[name].dtype) for name, x in noise.items()}


def _may_be_mask(tensor: Any) -> bool:
    return bool(tensor.any() and ((tensor == 0) | (tensor == 1)).all())


def _resized(
    inputs: Tensors,
    sizes: Mapping[tuple[str, int], int],
    fill: Callable[[str], float] = lambda name: 0,
) -> dict[str, Any]:
    resized = dict(inputs)
    for (name, axis), size in sizes.items():
        tensor = resized[name]
        kept = min(size, tensor.shape[axis])
        shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
        resized[name] = tensor.new_full(shape, fill(name))
        resized[name].narrow(axis, 0, kept).copy_(tensor.narrow(axis, 0, kept))
    return resized


def _begins_with(padded: Any, expected: Any) -> bool:
    if padded.ndim != expected.ndim:
        return False
    kept = padded[tuple(map(slice, expected.shape))]
    if kept.shape != expected.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(kept, expected)
    share = max(_TOLERANCE, _ROUNDING_STEPS * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(kept, expected, rtol=0, atol=share * scale, equal_nan=True)
