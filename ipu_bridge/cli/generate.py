"""Generate text with a model of transformers or a saved generator, and print it as it comes."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_bridge.base.files import as_path
from ipu_bridge.cli import flags, opening
from ipu_bridge.cli.progress import progress
from ipu_bridge.cli.terminal import write_prose
from ipu_bridge.errors import InputError, OptionError

if TYPE_CHECKING:
    from ipu_bridge.generation.generator import Generator
    from ipu_bridge.generation.tokenizer import TextStream

SIZES = {
    "max_length": "the most tokens of one text, its prompt included",
    "batch_size": "the texts that a saved generator takes at once",
    "chunk_size": "the tokens that a step takes for each row",
}
COMPILING_OPTIONS = (
    "precision", "keep_fp32", "target", "num_ipus", "split_at", "partials",
    "available_memory_proportion", "weights",
)  # fmt: skip
RUNNING_OPTIONS = ("popart_options", "engine_options")
_SAMPLING_SETTINGS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
_OTHER_SETTINGS = {
    "min_new_tokens": int,
    "repetition_penalty": float,
    "no_repeat_ngram_size": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a model's name on the Hugging Face Hub, its folder, or a saved generator"
    parser.add_argument("model", metavar="MODEL", help=text)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="- reads standard input")
    text = "save the generator as an .ipub file; the prompt may then be left out"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)
    chat = parser.add_mutually_exclusive_group()
    chat.add_argument("--system", metavar="TEXT", help="a system message, before the prompt")
    text = "continue the prompt as it is, without the model's chat template"
    chat.add_argument("--raw", action="store_true", help=text)

    text = "As in transformers, and by default as in the model's generation_config."
    group = parser.add_argument_group("generating", text)
    text = "by default, as many as fit"
    group.add_argument("--max-new-tokens", type=int, metavar="N", help=text)
    text = "the next four flags imply it, except for a temperature of 0"
    group.add_argument("--do-sample", action=argparse.BooleanOptionalAction, help=text)
    for name, kind in (_SAMPLING_SETTINGS | _OTHER_SETTINGS).items():
        group.add_argument(flags.flag_of(name), type=kind, metavar="N" if kind is int else "X")
    text = "a token that ends the text"
    group.add_argument("--eos-token-id", type=int, action="append", metavar="N", help=text)
    text = "for a model that asks for a beam search, which is not supported"
    group.add_argument("--num-beams", type=int, choices=[1], help=text)
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")

    group = parser.add_argument_group("compiling")
    for name, text in SIZES.items():
        group.add_argument(flags.flag_of(name), type=int, metavar="N", help=text)
    group.add_argument("--tokenizer", metavar="NAME|FOLDER", help="by default the model's own")
    for name in (*COMPILING_OPTIONS, *RUNNING_OPTIONS):
        flags.add_option(group, name)
    parser.set_defaults(**dict.fromkeys(COMPILING_OPTIONS))  # to tell which were given
    flags.add_device_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompt is None and not arguments.output:
        raise OptionError("Give a prompt to continue, or -o FILE to save the generator.")
    flags.check_files(arguments)
    prompt, settings = _prompt(arguments.prompt), _settings(arguments)
    with _generator(arguments) as generator:
        result: dict[str, Any] = {"written": arguments.output and str(arguments.output)}
        if arguments.output:
            generator.save(arguments.output)
            print(f"Wrote {arguments.output}.", file=sys.stderr)
        if prompt is not None:
            result |= _generate(generator, prompt, settings, arguments)
    if arguments.json:
        print(json.dumps(result))


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _prompt(argument: str | None) -> str | None:
    if argument != "-":
        return argument
    try:
        return sys.stdin.read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not text: {error}.") from None


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """They are checked now, as far as they can be without the model, since compiling is slow."""
    from ipu_bridge.generation.settings import settings_for

    settings = given(arguments, _SAMPLING_SETTINGS)
    if settings:
        settings["do_sample"] = arguments.temperature != 0
    others = ("max_new_tokens", "do_sample", "eos_token_id", "num_beams", *_OTHER_SETTINGS)
    settings |= given(arguments, others)
    settings_for(settings, {}, vocabulary_size=sys.maxsize)
    return settings


def open_generator(
    arguments: argparse.Namespace, model: str, compiling: Mapping[str, Any]
) -> Generator:
    """`compiling` has the keywords that only a model which is not yet compiled can take."""
    from ipu_bridge.generation.generator import Generator

    running = given(arguments, ("device", "timeout", "cache_dir"))
    running |= {name: dict(getattr(arguments, name)) for name in RUNNING_OPTIONS}
    if not _is_saved(as_path(model)):
        with progress("Compiling"):
            return Generator(model, **compiling, **running)
    if compiling:
        named = ", ".join(map(flags.flag_of, compiling))
        raise OptionError(f"{model} is already compiled, so {named} cannot change it.")
    with progress("Loading"):
        return Generator.load(model, **running)


def _generator(arguments: argparse.Namespace) -> Generator:
    if arguments.prompt is None and arguments.device == "auto":
        arguments.device = "simulator"  # nothing runs, so it will do for any target
    else:
        opening.device(arguments).announce()  # now, so that it does not break into the status line
    compiling = given(arguments, (*SIZES, "tokenizer", *COMPILING_OPTIONS))
    return open_generator(arguments, arguments.model, compiling)


def _is_saved(path: Path) -> bool:
    if path.is_dir():
        return not (path / "config.json").exists() and any(path.glob("*.ipub"))
    return path.is_file() or path.suffix.lower() == ".ipub"


def _generate(
    generator: Generator, prompt: str, settings: dict[str, Any], arguments: argparse.Namespace
) -> dict[str, Any]:
    compiled = generator._engine.compiled
    if compiled.reads_features:
        raise InputError(
            f"{arguments.model} reads speech, and not a prompt. In Python, give its "
            "input_features to Generator.generate."
        )
    tokenizer = generator.tokenizer
    is_chat = arguments.system is not None or (tokenizer.has_chat_template and not arguments.raw)
    if is_chat:
        turns = given(arguments, ["system"]) | {"user": prompt}
        tokens = tokenizer.encode_chat([{"role": r, "content": text} for r, text in turns.items()])
    else:
        tokens = tokenizer.encode(prompt)
    if not tokens:
        raise InputError("The prompt is empty.")
    room = max(generator.max_length - (1 if compiled.has_encoder else len(tokens)), 1)
    most = min(room, compiled.generation_config.get("max_new_tokens") or room)
    continues_prompt = not (is_chat or compiled.has_encoder)
    stream = tokenizer.stream(tokens if continues_prompt else ())
    printer = _Printer(stream, (lambda _: None) if arguments.json else write_prose)
    generator.generate(
        [tokens],
        attention_mask=[[1] * len(tokens)],
        streamer=printer,
        seed=arguments.seed,
        **{"max_new_tokens": most} | settings,
    )
    return {"text": "".join(printer.pieces), "tokens": printer.tokens, "prompt_tokens": tokens}


class _Printer:
    """A streamer for one row, which shows only what follows the prompt."""

    def __init__(self, stream: TextStream, show: Callable[[str], None]) -> None:
        self._stream, self._show = stream, show
        self.tokens: list[int] = []
        self.pieces: list[str] = []

    def put(self, column: Any) -> None:
        if column.ndim == 1:  # the prompt comes first, as rows
            self.tokens.append(int(column[0]))
            self.pieces.append(self._stream.add(self.tokens[-1]))
            self._show(self.pieces[-1])

    def end(self) -> None:
        self.pieces.append(self._stream.finish())
        self._show(self.pieces[-1] + "\n")
