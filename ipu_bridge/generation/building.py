"""Compile a model of transformers for generating. Only this needs torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ipu_bridge.base.options import Options
from ipu_bridge.compiler.building import build
from ipu_bridge.compiler.request import make_request
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import MAIN, Executable
from ipu_bridge.frontends.reading import open_source
from ipu_bridge.frontends.transformers.checking import checked_step
from ipu_bridge.frontends.transformers.working_copy import working_copy
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import CANDIDATES, STEP, Sizes


def build_generator(
    model: Any, sizes: Sizes, options: Options, tokenizer_files: Mapping[str, bytes]
) -> CompiledGenerator:
    model = working_copy(model, sizes.max_length)
    executable = build_decoder(model, sizes, options)
    vocabulary_size = model.get_output_embeddings().weight.shape[0]
    generation_config = json.loads(model.generation_config.to_json_string())
    return CompiledGenerator(executable, sizes, vocabulary_size, generation_config, tokenizer_files)


def build_decoder(model: Any, sizes: Sizes, options: Options) -> Executable:
    module, examples = checked_step(
        model, sizes.max_length, sizes.rows, sizes.chunk_size, CANDIDATES
    )
    source = open_source(module, examples, None, ())
    state = {f"cache.{index}": 2 + index for index in range(len(examples["cache"]))}
    request = make_request(source, replace(options, state=state, host_fallback=False))
    built = build(source, request, request.batching.required_shapes(), ConstantPool())
    return replace(built, entries={STEP: built.entries[MAIN]})
