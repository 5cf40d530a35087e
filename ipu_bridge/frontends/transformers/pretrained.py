"""From a live model, a folder or a name on the Hugging Face Hub, to a model and its tokenizer."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ipu_bridge.base.files import as_path
from ipu_bridge.base.overwriting import note_read
from ipu_bridge.errors import Error, FileError, OptionError

_log = logging.getLogger("ipu_bridge")
# A model that comes with a tokenizer has at least one of these.
_VOCABULARY_FILES = (
    "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "tokenizer.model",
    "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip


def open_pretrained(model_or_name: Any, tokenizer: Any = None) -> tuple[Any, dict[str, bytes]]:
    """The model, and its tokenizer's files by name: none, if it has no tokenizer.

    A folder or a name is read in float32. Neither its own code nor a pickle is ever run.
    `tokenizer` may be live, a folder or a name too; by default it comes from where the model did.
    """
    if is_named := isinstance(model_or_name, str | os.PathLike):
        origin = _location(model_or_name, "model")
        model = _read_model(origin)
    else:
        model = _checked_live(model_or_name)
        origin = model.name_or_path
    if tokenizer is not None:
        return model, files_of(_given_tokenizer(tokenizer))
    if not is_named and not _may_exist(origin):
        return model, {}
    try:
        return model, files_of(_read_tokenizer(origin)) if _has_tokenizer(origin) else {}
    except FileError as error:
        _log.warning("%s The generator will take only token ids.", error)
        return model, {}


def _transformers() -> Any:
    try:
        import torch  # noqa: F401 (transformers imports without it, and fails later)
        import transformers
    except ImportError as error:
        raise Error(
            f"Making a generator needs transformers and torch ({error}). Install "
            "ipu-bridge[transformers]. Loading a saved generator needs neither."
        ) from None
    return transformers


def _location(given: Any, what: str) -> str:
    """A folder, or else a name for the Hub. What can only be a path is never sent there."""
    path = as_path(given)
    if given != "" and path.is_dir():
        for file in path.iterdir():
            note_read(file, f"the {what}'s file")
        return str(path)
    if path.is_file():
        way_out = "Open a saved generator with Generator.load"
        if path.suffix.lower() != ".ipub":
            way_out = "Give the folder that save_pretrained wrote"
        raise FileError(f"{given} is a file, and not the folder of a {what}. {way_out}.")
    if not _may_exist(given):
        raise FileError(f"Cannot read the {what} {str(given)!r}: there is no such folder.")
    return given


def _may_exist(name: Any) -> bool:
    if not isinstance(name, str) or not name or name.lower().endswith(".ipub"):
        return False
    return Path(name).is_dir() or (name[0] not in "./~" and name.count("/") <= 1)


@contextlib.contextmanager
def _reading(what: str, origin: str) -> Iterator[None]:
    """transformers, the Hub's client and safetensors raise errors of many unrelated types."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        if "trust_remote_code" in str(error):
            cause = f"it needs code of its own, which is never run here. Load the {what} yourself"
            cause += " if you trust that code, and pass it in place of its name"
        elif "safetensors" in cause and isinstance(error, OSError):
            cause += ". Pickled weights are never read; save_pretrained writes safetensors"
        raise FileError(f"Cannot read the {what} {origin}: {cause}.") from error


def _read_model(origin: str) -> Any:
    transformers = _transformers()
    if Path(origin).is_dir() and not Path(origin, "config.json").exists():
        raise FileError(f"{origin} is not the folder of a model: it has no config.json.")
    with _reading("model", origin):
        config = transformers.AutoConfig.from_pretrained(origin, trust_remote_code=False)
        model, loading = _generating_class(config, origin).from_pretrained(
            origin,
            dtype="float32",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):  # transformers fills them with random numbers
        raise FileError(
            f"{origin} lacks {len(missing)} of the weights that {type(model).__name__} needs to "
            f"generate, such as {missing[0]}. Use a model that was saved with its language head."
        )
    return model


def read_config(file: Path) -> Any:
    note_read(file, "the config")
    with _reading("config", str(file)):
        return _transformers().AutoConfig.from_pretrained(str(file), trust_remote_code=False)


def _generating_class(config: Any, origin: str) -> Any:
    library = _transformers()
    kinds = [(library.MODEL_FOR_CAUSAL_LM_MAPPING, library.AutoModelForCausalLM)]
    if getattr(config, "is_encoder_decoder", False):
        kinds = [
            (library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, library.AutoModelForSeq2SeqLM),
            (library.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, library.AutoModelForSpeechSeq2Seq),
        ]
    # BERT and its kin have a causal class too, which their weights were not trained for.
    if not any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        for configs, auto_class in kinds:
            if type(config) in configs:
                return auto_class
    raise OptionError(
        f"{origin} is a {config.model_type} model, which does not generate text from text or "
        "speech. Load it with transformers, and give it to ipu_bridge.compile."
    )


def _checked_live(model: Any) -> Any:
    kind = type(model).__name__
    if not isinstance(model, _transformers().PreTrainedModel):
        merging = " Call its merge_and_unload first." if hasattr(model, "merge_and_unload") else ""
        raise OptionError(
            f"Expected a model of transformers, its folder or its name; got {kind}.{merging}"
        )
    if not model.can_generate():
        raise OptionError(
            f"{kind} does not generate. Load the model with AutoModelForCausalLM, "
            "AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq."
        )
    return model


def _given_tokenizer(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        if not _has_tokenizer(origin := _location(given, "tokenizer")):
            raise FileError(f"Cannot find a tokenizer in {given}.")
        return _read_tokenizer(origin)
    tokenizer = getattr(given, "tokenizer", given)  # a processor, as Whisper's, holds one
    if not isinstance(tokenizer, _transformers().PreTrainedTokenizerBase):
        raise OptionError(
            "tokenizer must be a tokenizer of transformers, its folder or its name; "
            f"got {type(given).__name__}."
        )
    return tokenizer


def _has_tokenizer(origin: str) -> bool:
    """Without any files, AutoTokenizer makes an empty tokenizer and does not fail."""
    for name in _VOCABULARY_FILES:
        with contextlib.suppress(OSError, ValueError):
            if _transformers().utils.cached_file(origin, name):
                return True
    return False


def _read_tokenizer(origin: str) -> Any:
    with _reading("tokenizer", origin):
        return _transformers().AutoTokenizer.from_pretrained(origin, trust_remote_code=False)


def files_of(tokenizer: Any) -> dict[str, bytes]:
    """Saved anew, because transformers converts older forms to tokenizer.json as it reads them."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
