"""`Generator.generate` against transformers' `generate`, on one small seeded model."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, TextIteratorStreamer, TextStreamer

import ipu_bridge
from ipu_bridge.errors import DeviceError, InputError, OptionError
from ipu_bridge.generation.decoder import Decoder
from ipu_bridge.generation.prompts import Prompt
from tests.generation.models import VOCABULARY_SIZE, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

MAX_LENGTH = 40
ONE = torch.tensor([[8, 9, 10]])
FIVE = torch.tensor(
    [
        [0, 0, 0, 0, 5, 6, 7],
        [8, 9, 10, 11, 12, 13, 14],
        [0, 0, 0, 0, 0, 0, 3],
        [0, 0, 40, 41, 40, 41, 40],
        [0, 0, 0, 0, 0, 90, 2],
    ]
)
STOPS = list(range(10, 22))  # enough of them that the five texts end at different lengths


@pytest.fixture(scope="module")
def model():
    return tiny_llama()


@pytest.fixture(scope="module")
def generator(model):
    with ipu_bridge.Generator(model, MAX_LENGTH, 2, chunk_size=3, device="simulator") as generator:
        yield generator


def another(generator, **generation_config):
    """The same graphs, as if the model had come with this config."""
    compiled = replace(generator._engine.compiled, generation_config=generation_config)
    return ipu_bridge.Generator._from_compiled(compiled, generator.device)


class Recorder:
    def __init__(self, on_put=lambda: None):
        self.calls, self._on_put = [], on_put

    def put(self, tokens):
        self.calls.append((tokens.dtype, tokens.tolist()))
        if len(self.calls) == 3:
            self._on_put()

    def end(self):
        self.calls.append("end")


class Numerals:
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_length": 12, "attention_mask": torch.ones_like(FIVE)},
        {"max_new_tokens": MAX_LENGTH - 7, "attention_mask": FIVE != 0},
        {"eos_token_id": STOPS, "pad_token_id": 1, "attention_mask": (FIVE != 0).long()},
        {"eos_token_id": STOPS, "pad_token_id": None, "min_new_tokens": 4},
        {"eos_token_id": torch.tensor(STOPS), "min_length": 12},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "forced_eos_token_id": 4},
        {"repetition_penalty": 0.2, "max_new_tokens": 6},
        {"suppress_tokens": list(range(90)), "begin_suppress_tokens": [90, 91, 92]},
        {"do_sample": True, "top_k": 1, "max_new_tokens": 6},
        {"do_sample": True, "top_k": 0, "top_p": 0.0, "max_new_tokens": 6},
        {"generation_config": GenerationConfig(max_new_tokens=3, repetition_penalty=2.0)},
        {"num_beams": 1, "use_cache": True, "output_scores": False, "max_new_tokens": 1},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_more_prompts_than_rows_give_and_stream_what_transformers_does(model, generator, arguments):
    ours, theirs = Recorder(), Recorder()
    result = generator.generate(input_ids=FIVE, streamer=ours, **arguments)
    assert result.dtype == torch.int64
    assert result.tolist() == model.generate(FIVE, streamer=theirs, **arguments).tolist()
    assert ours.calls == theirs.calls


def test_a_finished_row_takes_the_next_prompt_at_once(generator, monkeypatch):
    steps, step = [], Decoder.candidates
    monkeypatch.setattr(Decoder, "candidates", lambda *given: steps.append(1) or step(*given))
    prompts = torch.arange(30, 38)[:, None]
    result = generator.generate(prompts, eos_token_id=STOPS, pad_token_id=1, max_new_tokens=30)
    lengths = [next((n for n in range(1, 30) if row[n] in STOPS), 30) for row in result.tolist()]
    busy = [0, 0]
    for length in lengths:
        busy[np.argmin(busy)] += length
    assert len(steps) == max(busy) < sum(map(max, lengths[::2], lengths[1::2]))


@pytest.mark.parametrize("given", [[[8, 9, 10]], [8, 9, 10], ONE.numpy().astype(np.uint8)])
def test_lists_and_numpy_give_numpy(model, generator, given):
    result = generator.generate(given, max_new_tokens=3)
    assert (type(result), result.dtype) == (np.ndarray, np.int64)
    assert result.tolist() == model.generate(ONE, max_new_tokens=3).tolist()


def test_without_a_prompt_the_text_begins_with_bos(model, generator):
    arguments = {"bos_token_id": 7, "forced_bos_token_id": 9, "max_new_tokens": 4}
    assert generator.generate(**arguments).tolist() == model.generate(**arguments).tolist()


def test_the_default_length_ends_where_the_cache_does(generator):
    assert generator.generate([5] * (MAX_LENGTH - 2)).shape == (1, MAX_LENGTH)


def test_the_models_config_gives_the_defaults(model, generator):
    own = {"max_new_tokens": 9, "repetition_penalty": 0.5, "eos_token_id": [*STOPS, 5000]}
    with another(generator, pad_token_id=0, a_custom_entry=1, **own) as configured:
        assert torch.equal(configured.generate(FIVE), model.generate(FIVE, **own))
        config = GenerationConfig(max_new_tokens=4, repetition_penalty=3.0)
        assert torch.equal(
            configured.generate(FIVE, config, max_new_tokens=6, eos_token_id=None),
            model.generate(FIVE, max_new_tokens=6, repetition_penalty=3.0),
        )


def test_a_default_that_cannot_be_honoured_is_refused_with_the_way_out(generator):
    with another(generator, num_beams=4, length_penalty=2.0, max_length=448) as configured:
        with pytest.raises(OptionError, match=r"model's generation_config.*pass num_beams=1"):
            configured.generate(ONE)
        with pytest.raises(InputError, match=r"model's generation_config.*max_new_tokens=37"):
            configured.generate(ONE, num_beams=1)
        assert configured.generate(ONE, num_beams=1, max_new_tokens=37).shape == (1, MAX_LENGTH)


def test_a_max_length_that_is_overruled_is_logged(generator, caplog):
    with another(generator, max_new_tokens=5) as configured:
        assert configured.generate(ONE, max_length=4).shape == (1, 8)
    assert "max_length=4 has no effect" in caplog.text


def test_a_seed_repeats_a_sampled_text(generator):
    def sampled(**arguments):
        return generator.generate(ONE.repeat(3, 1), do_sample=True, **arguments).tolist()

    first = sampled(seed=1)
    assert first == sampled(seed=1) != sampled(seed=2)
    assert first[0] != first[1] != first[2]
    torch.manual_seed(3)
    first, second = sampled(), sampled()
    torch.manual_seed(3)
    assert first == sampled() != second


def test_texts_with_settings_of_their_own_join_a_running_batch(generator):
    engine = generator._engine
    requests = [
        {"do_sample": True, "max_new_tokens": 12},
        {"do_sample": True, "max_new_tokens": 4, "top_k": 0},  # which brings all the logits
    ]
    texts = [engine.text(Prompt([8, 9, 10]), engine.settings(own), (7, 0)) for own in requests]
    with engine.turn() as batch:
        for text in texts:
            batch.admit([text])
            batch.advance()
        while not batch.is_empty:
            batch.advance()
    for text, own in zip(texts, requests, strict=True):
        assert [text.tokens] == generator.generate(ONE, seed=7, **own).tolist()


def test_transformers_streamers_get_the_text(model, generator, capsys):
    expected = Numerals().decode(model.generate(ONE)[0, 3:].tolist())
    generator.generate(ONE.numpy(), streamer=TextStreamer(Numerals(), skip_prompt=True))
    assert capsys.readouterr().out == expected + "\n"
    streamer = TextIteratorStreamer(Numerals(), skip_prompt=True, timeout=60)
    with ThreadPoolExecutor() as pool:
        pool.submit(generator.generate, ONE, streamer=streamer)
        assert "".join(streamer) == expected


def test_an_interrupted_generator_is_usable(model, generator):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generator.generate(FIVE[:2], streamer=Recorder(interrupt))
    for misuse in (generator.close, lambda: generator.generate(ONE)):
        with pytest.raises(DeviceError, match="within its own generate"):
            generator.generate(FIVE[:2], streamer=Recorder(misuse))
    assert torch.equal(generator.generate(FIVE), model.generate(FIVE))


def test_threads_take_turns(model, generator):
    with ThreadPoolExecutor(len(FIVE)) as pool:
        results = list(pool.map(generator.generate, FIVE))
    assert torch.equal(torch.cat(results), model.generate(FIVE))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_generates(generator):
    expected = generator.generate([8, 9, 10]).tolist()
    if (child := os.fork()) == 0:
        is_same = False
        try:
            is_same = generator.generate([8, 9, 10]).tolist() == expected
        finally:
            os._exit(0 if is_same else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_beams": 4}, OptionError, "num_beams, which is 4.*pass num_beams=1"),
        ({"logits_processor": [print]}, OptionError, "logits_processor"),
        ({"inputs_embeds": torch.zeros(1, 3, 32)}, OptionError, "inputs_embeds"),
        ({"generation_config": GenerationConfig(max_time=1.0)}, OptionError, "max_time"),
        ({"generation_config": "greedy"}, OptionError, "GenerationConfig or a dict"),
        ({"max_new_token": 4}, OptionError, "Did you mean max_new_tokens"),
        ({"max_new_tokens": 0}, OptionError, "max_new_tokens must be"),
        ({"do_sample": "no"}, OptionError, "True or False"),
        ({"do_sample": True, "temperature": 0}, OptionError, "do_sample=False"),
        ({"top_p": float("nan")}, OptionError, "top_p must be"),
        ({"top_k": 2.5}, OptionError, "top_k must be"),
        ({"repetition_penalty": 0}, OptionError, "above 0"),
        ({"eos_token_id": "</s>"}, OptionError, "eos_token_id must be"),
        ({"eos_token_id": [1, VOCABULARY_SIZE]}, OptionError, "tokens are 0 to 95"),
        ({"bad_words_ids": [3, 4]}, OptionError, "list of lists"),
        ({"seed": -1}, OptionError, "seed must be"),
        ({"streamer": print}, OptionError, "put and end"),
        ({"max_new_tokens": 38}, InputError, "grows to 41.*max_new_tokens=37"),
        ({"max_length": 41}, InputError, "grows to 41"),
        ({"max_length": 3}, InputError, "allows no new"),
        ({"inputs": [1] * MAX_LENGTH}, InputError, "leaves no room"),
        ({"inputs": None}, InputError, "needs input_ids"),
        ({"input_ids": ONE}, InputError, "both inputs and input_ids"),
        ({"inputs": "Hello"}, InputError, r"\*\*tokenizer"),
        ({"inputs": ["Hello", "there"]}, InputError, r"\*\*tokenizer"),
        ({"inputs": {"input_ids": ONE}}, InputError, r"\*\*tokenizer"),
        ({"inputs": object()}, InputError, "input_ids"),
        ({"inputs": [[1, 2], [3]]}, InputError, "padding=True"),
        ({"inputs": [[]]}, InputError, "at least one token"),
        ({"inputs": ONE.float()}, InputError, "whole numbers"),
        ({"inputs": [[1, -1]]}, InputError, "token -1"),
        ({"inputs": [[1, 2**32 + 1]]}, InputError, "tokens are 0 to 95"),
        ({"inputs": [[1, 2, 0]]}, InputError, 'padding_side="left"'),
        ({"attention_mask": [[1, 0, 1]]}, InputError, 'padding_side="left"'),
        ({"attention_mask": [[0, 0, 0]]}, InputError, "hides all of row 0"),
        ({"attention_mask": [[1, 1]]}, InputError, "shape"),
        ({"attention_mask": [[1, 1, 2]]}, InputError, "only 0 and 1"),
        ({"token_type_ids": ONE * 0}, InputError, "return_token_type_ids=False"),
        ({"decoder_input_ids": ONE}, InputError, "got decoder_input_ids"),
    ],
)
def test_bad_calls_are_refused_before_any_work(generator, monkeypatch, arguments, error, message):
    monkeypatch.setattr(generator._engine, "turn", None)
    with pytest.raises(error, match=message):
        generator.generate(**{"inputs": ONE} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_length": 1}, OptionError, "max_length"),
        ({"batch_size": 0}, OptionError, "batch_size"),
        ({"max_length": 8, "chunk_size": 9}, OptionError, "chunk_size"),
        ({"precision": "auto"}, OptionError, "fp32, fp16"),
        ({"device": "cuda"}, OptionError, "device"),
        ({"replicas": 2}, TypeError, "unexpected keyword argument 'replicas'"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(arguments, error, message):
    with pytest.raises(error, match=message):
        ipu_bridge.Generator(object(), **arguments)


def test_a_generator_is_neither_copied_nor_used_once_closed(generator):
    with another(generator) as closed, pytest.raises(TypeError, match="save"):
        copy.copy(closed)
    closed.close()
    with pytest.raises(DeviceError, match="closed"):
        closed.generate(ONE)


def test_importing_generator_needs_no_torch():
    program = "import sys; from ipu_bridge import Generator; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("positions", "expected"), [(448, 448), (2048, 512)])
def test_the_default_length_is_one_that_the_model_has(positions, expected, monkeypatch):
    lengths = []

    def build_generator(model, sizes, *_):
        lengths.append(sizes.max_length)
        raise NotImplementedError  # compiling takes seconds, and would show no more

    monkeypatch.setattr("ipu_bridge.generation.building.build_generator", build_generator)
    with pytest.raises(NotImplementedError):
        ipu_bridge.Generator(tiny_llama(max_position_embeddings=positions), device="simulator")
    assert lengths == [expected]
