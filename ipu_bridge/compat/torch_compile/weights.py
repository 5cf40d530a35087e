"""Notice when the weights that were built into a model are no longer the module's."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import xxhash


def fingerprint(tensor: Any, hash_contents: bool) -> Hashable:
    """A value that changes with the tensor.

    Only its contents show a write through `.data` or NumPy, or one to an inference tensor.
    """
    if hash_contents or tensor.is_inference():
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        return tensor.shape, xxhash.xxh3_128_intdigest(data.numpy())
    return tensor.shape, id(tensor), tensor.data_ptr(), tensor._version
