"""A compiled encoder, which gives a text the keys and values that its decoder attends to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dtype
from ipu_bridge.errors import InputError
from ipu_bridge.executable.executable import Variant
from ipu_bridge.executable.ports import as_held
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.runtime.loading import load_variant
from ipu_bridge.runtime.session import Session

ENCODE = "encode"  # the second entry of an encoder-decoder's executable


def encoded_variable(index: int) -> str:
    """The variable of the step that holds this result of the encoder, for every row."""
    return f"encoded.{index}"


def fitted_inputs(variant: Variant, given: Mapping[str, Array]) -> Mapping[str, Array]:
    """One text's inputs, less any padding at its end. Ones that do not fit are refused."""
    first = variant.signature.inputs[0]
    name, shape = first.name, cast(Dims, first.shape)[1:]
    if name not in given:
        raise InputError(f"This model's encoder takes {name}; got {next(iter(given))}.")
    if "attention_mask" in given:
        length = int(np.flatnonzero(given["attention_mask"])[-1]) + 1
        if length > shape[0]:
            raise InputError(
                f"An input has {length:,} tokens, past the generator's max_length of {shape[0]:,}. "
                "Shorten it, or make a Generator with a larger max_length."
            )
        return {key: row[:length] for key, row in given.items()}
    if given[name].shape != shape:
        raise InputError(
            f"Each row of {name} must have the shape {shape}; got {given[name].shape}. Use the "
            "model's own processor, which pads a short recording, and split a longer one."
        )
    return given


class Encoder:
    """Runs in the decoder's session, and writes rows of the variables that the step only reads.

    Its graph takes one text, so no work is spent on the rows that keep theirs.
    """

    def __init__(self, session: Session, variant: Variant, step: Variant) -> None:
        self.variant, self._session = variant, session
        self._run = load_variant(session, variant, shares_constants=True)
        (segment,) = step.device_segments
        names = map(encoded_variable, range(len(variant.signature.outputs)))
        self._dtypes = {name: dtype(segment.carried[name][0]) for name in names}

    def encode(self, texts: Mapping[int, Mapping[str, Array]]) -> None:
        """`texts` has the inputs for some rows. An IPU reloads twice, however many they are."""
        before = self._session.read(self._dtypes)
        after = {name: as_held(x, self._dtypes[name]).copy() for name, x in before.items()}
        for row, inputs in texts.items():
            feeds = [_padded(inputs[spec.name], spec) for spec in self.variant.signature.inputs]
            for variable, result in zip(after.values(), self._run(feeds), strict=True):
                variable[row] = as_held(result, variable.dtype)[0]
        self._session.write(after)


def _padded(row: Array, spec: TensorSpec) -> IArray:
    """A batch of one. Zeros follow a text, and so its mask hides them."""
    batch = np.zeros(cast(Dims, spec.shape), spec.dtype)
    batch[0, : len(row)] = row
    return IArray(batch)
