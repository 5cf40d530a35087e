"""The errors that reach a user. All derive from `Error`."""

from __future__ import annotations

import errno
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ParamSpec, TypeVar

_MOST_PROBLEMS_SHOWN = 200
# Control characters, the marks that reverse the direction of text, and halves of characters.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def printable(text: str, keep_lines: bool = False) -> str:
    """The text with escapes in place of the characters that a terminal would take as commands."""
    if keep_lines:
        return "\n".join(map(printable, text.split("\n")))
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Error(Exception):
    """Something is wrong with a model, an argument or the device; the message says what."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep_lines=True)


class OptionError(Error, ValueError):
    """An argument of `compile`, or a flag of the command, is not valid."""


class FileError(Error):
    """A file cannot be read or written, or does not hold what it should."""


class InputError(Error, ValueError):
    """A tensor does not match the model's signature, or cannot go to the device."""


class DeviceError(Error, RuntimeError):
    """The device is missing, or failed while loading or running a graph."""


class StoppedOnData(DeviceError):
    """A run stopped because of its inputs' values; the device is fine."""


class BadIndex(InputError, StoppedOnData):
    """An input holds an index that is outside its axis. It is an error of both kinds."""


class TrainingError(Error, RuntimeError):
    """Training cannot go on: the loss is not finite, or another process is gone."""


class RemoteError(Error, RuntimeError):
    """A server cannot be reached, refused a call, or answered wrongly."""

    status: int | None = None  # the HTTP status, or its like for gRPC, if there was one


class OutOfMemory(Error, MemoryError):
    """The host has too little memory."""


class NotCopyable(Error, TypeError):
    """An object that holds a device or a connection cannot be pickled or copied."""


class NotProvided(Error, AttributeError):
    """An adapter in `ipu_bridge.compat` lacks a name that its original has."""


class InternalError(Error):
    """A bug in ipu_bridge, and not a fault of the model. Its traceback belongs in a bug report."""

    def __init__(self, what: str, cause: BaseException | None = None) -> None:
        super().__init__(what if cause is None else f"{what} ({type(cause).__name__}: {cause})")

    def __str__(self) -> str:
        what = super().__str__()
        return f"{what}. This is a bug in ipu_bridge; please report it with the traceback."


@dataclass(frozen=True)
class Problem:
    """Why one node cannot be compiled."""

    node: str
    op_type: str
    cause: str
    way_out: str = ""
    needs_constant: tuple[str, ...] = ()  # the inputs whose values would let it compile

    def __str__(self) -> str:
        text = f"{printable(self.op_type)} {self.node!r}: {self.cause}. {self.way_out}"
        return printable(text.rstrip(), keep_lines=True)


class CompileError(Error):
    """The model cannot be compiled. `problems` has an entry for each node at fault."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(dict.fromkeys(problems))

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return f"Cannot compile {self.problems[0]}"
        lines = [f"Cannot compile the model; {len(self.problems)} problems:"]
        by_way_out: dict[str, list[Problem]] = {}
        for problem in self.problems[:_MOST_PROBLEMS_SHOWN]:
            by_way_out.setdefault(problem.way_out, []).append(replace(problem, way_out=""))
        for way_out, problems in by_way_out.items():
            lines += [f"  {problem}" for problem in problems]
            if way_out:
                lines.append(f"    {printable(way_out, keep_lines=True)}")
        if (hidden := len(self.problems) - _MOST_PROBLEMS_SHOWN) > 0:
            lines.append(f"  and {hidden} more, listed in this error's `problems`")
        return "\n".join(lines)


class Refusal(Error):
    """One node cannot be compiled. Whoever knows which node turns this into a `Problem`."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.way_out = way_out


def reporting_host_faults(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Make a public function raise our errors when memory runs out or the file system fails."""

    @functools.wraps(function)
    def reporting(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except (Error, BrokenPipeError):
            raise
        except (MemoryError, OSError) as error:
            raise _host_fault(error) from error

    return reporting


def _host_fault(error: MemoryError | OSError) -> Error:
    if isinstance(error, OSError) and error.errno != errno.ENOMEM:
        return FileError(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.")
    detail = f" ({error})" if str(error) else ""
    return OutOfMemory(
        f"The host has too little memory{detail}. Free some, or use a smaller model or batch."
    )


class Unsupported(Refusal):
    """A valid node that the device cannot run. Unlike other refusals, it may go to the host."""
