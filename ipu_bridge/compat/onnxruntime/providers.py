"""Execution providers. Whichever a program asks for, its model is compiled for the IPU."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ipu_bridge.compat import settings
from ipu_bridge.errors import OptionError

IPU, CPU = "IPUExecutionProvider", "CPUExecutionProvider"
_log = logging.getLogger("ipu_bridge")


def get_available_providers() -> list[str]:
    return [IPU, CPU]


def options_among(
    providers: Sequence[Any] | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> dict[str, Any]:
    """Our options, from providers that are names or pairs of a name and its options."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options:
        if len(provider_options) != len(listed):
            raise OptionError("providers and provider_options must have the same length.")
        listed = list(zip(listed, provider_options, strict=True))
    found: dict[str, Any] = {}
    for provider in listed:
        match (provider, {}) if isinstance(provider, str) else provider:
            case (str(name), Mapping() as options):
                found |= _options_of(name, options)
            case _:
                raise OptionError(f"A provider is a name or (name, options); got {provider!r}.")
    return found


def _options_of(provider: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if provider == IPU:
        return {name: _parsed(value) for name, value in settings.checked(options, IPU).items()}
    if provider != CPU:
        _log.warning("%s is not available, so neither it nor its options are used.", provider)
    elif ours := sorted(options.keys() & settings.KEYWORDS):
        raise OptionError(f"{ours[0]} is an option of {IPU}, and not of {CPU}.")
    return {}


def _parsed(value: Any) -> Any:
    """Programs often give every option of a provider as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
