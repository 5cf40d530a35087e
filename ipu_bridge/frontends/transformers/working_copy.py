"""Set a model up for export without changing the user's."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from ipu_bridge.errors import CompileError, OptionError, Problem

# The names under which configs state how many positions a model has.
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


class PositionLimit(NamedTuple):
    positions: int
    name: str  # of the config's entry that sets it


def refusal(model: Any, cause: str, way_out: str) -> CompileError:
    return CompileError([Problem(type(model).__name__, "model", cause, way_out)])


def working_copy(model: Any, max_length: int) -> Any:
    """The model in float32 and in evaluation mode, with no branch on its inputs' values.

    It shares the weights that are float32 already.
    """
    _require_plain_weights(model)
    _require_positions(model, max_length)
    tensors = {id(x): torch.nn.Parameter(_on_host(x), False) for x in model.parameters()}
    tensors |= {id(x): _on_host(x).clone() for x in model.buffers()}
    own = copy.deepcopy(model, tensors).eval()
    for part in own.modules():
        if isinstance(config := getattr(part, "config", None), PreTrainedConfig):
            config._attn_implementation = "eager"
            config._experts_implementation = "batched_mm"
            config.return_dict = True
        if hasattr(part, "rope_type"):
            _fix_frequencies(part, max_length)
    return own


def _on_host(tensor: Any) -> Any:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _require_plain_weights(model: Any) -> None:
    if getattr(model, "hf_quantizer", None) and getattr(model, "is_quantized", False):
        raise refusal(model, "its weights are quantized", "Use the original checkpoint.")
    if any(weight.is_meta for weight in model.parameters()):
        raise refusal(model, "some of its weights are not in memory", "Load it without device_map.")


def position_limit(model: Any) -> PositionLimit | None:
    config = model.config.get_text_config(decoder=True)
    for name in _POSITION_LIMITS:
        stated = getattr(config, name, None)
        if isinstance(stated, int) and stated > 0:
            return PositionLimit(round(stated * _stretch(config)), name)
    return None


def _require_positions(model: Any, max_length: int) -> None:
    if (limit := position_limit(model)) and max_length > limit.positions:
        raise OptionError(
            f"max_length is {max_length}, but {type(model).__name__} has {limit.positions} "
            f"positions (see {limit.name} in its config). Use max_length={limit.positions} or less."
        )


def _stretch(config: Any) -> float:
    """A fixed scaling of rotary embeddings may go past the stated positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn") or not rope.get("factor"):
        return 1
    stated = config.max_position_embeddings
    return max(1, rope["factor"] * rope.get("original_max_position_embeddings", stated) / stated)


def _fix_frequencies(rotary: Any, max_length: int) -> None:
    """Some rotary embeddings change their frequencies once a text is long, for all its tokens.

    Up to that length they are the ordinary kind. A model may have one for each type of layer.
    """
    is_by_layer = isinstance(rotary.rope_type, dict)
    kinds = rotary.rope_type if is_by_layer else {"": rotary.rope_type}
    for layer_type, kind in kinds.items():
        if kind == "longrope":
            settings = rotary.config.rope_parameters
            limit = settings.get(layer_type, settings)["original_max_position_embeddings"]
        elif "dynamic" in kind:
            limit = rotary.original_max_seq_len
        else:
            continue
        if max_length > limit:
            raise OptionError(
                f"max_length is {max_length}, but the model's rotary embedding ({kind}) changes "
                f"after {limit} tokens, which would outdate the cache. Use max_length={limit} or "
                "less."
            )
        # A long text that the model has already seen leaves its frequencies behind.
        prefix = f"{layer_type}_" if is_by_layer else ""
        if (original := getattr(rotary, f"{prefix}original_inv_freq", None)) is not None:
            setattr(rotary, f"{prefix}inv_freq", original)
        rotary.rope_type = rotary.rope_type | {layer_type: "default"} if is_by_layer else "default"
