"""Decoder-only models generate what transformers does, or are refused."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers

import ipu_bridge
from ipu_bridge.base.options import Options
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.frontends.transformers.checking import checked_step
from ipu_bridge.frontends.transformers.working_copy import working_copy
from ipu_bridge.generation.batch import RunningBatch, Text
from ipu_bridge.generation.building import build_generator
from ipu_bridge.generation.decoder import Decoder, Sizes
from ipu_bridge.runtime.devices import choose
from tests.generation.models import FAMILIES, POSITIONS, tiny_llama, tiny_model

SIZES = Sizes(rows=3, chunk_size=4, max_length=44)
QUICK = ("bloom", "gemma2", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox")


class Greedy:
    needs_all_logits = False

    def __init__(self, count):
        self._left = count

    def from_candidates(self, logits, tokens):
        assert np.isfinite(logits).all()
        self._left -= 1
        return int(tokens[logits.argmax()])

    def finish_reason(self):
        return None if self._left else "length"


class Following(Greedy):
    """Continues with the given tokens, and notes whether each was the best."""

    def __init__(self, tokens):
        super().__init__(len(tokens))
        self._tokens, self.agreements = iter(tokens), []

    def from_candidates(self, logits, tokens):
        token = next(self._tokens)
        self.agreements.append(super().from_candidates(logits, tokens) == token)
        return token


def decoder_of(model, sizes=SIZES, **options):
    compiled = build_generator(model, sizes, Options(**options), {})
    return Decoder(compiled.executable, sizes, choose("simulator"))


def finish(decoder, texts):
    batch = RunningBatch(decoder)
    batch.admit(texts)
    while not batch.is_empty:
        batch.advance()


def generated(decoder, prompts, count=32):
    texts = [Text(list(own), Greedy(count)) for own in prompts]
    finish(decoder, texts)
    return [text.tokens for text in texts]


def expected(model, prompts, count=32):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    tensors = [torch.tensor([own]) for own in prompts]
    return [
        model.generate(x, attention_mask=torch.ones_like(x), **settings)[0].tolist()
        for x in tensors
    ]


def prompts_of(*lengths, below=32):
    rng = np.random.default_rng(0)
    return [rng.integers(1, below, length).tolist() for length in lengths]


@pytest.mark.parametrize(
    "family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_greedy_text_is_that_of_transformers(family):
    model, prompts = tiny_model(family), prompts_of(1, 6, 12)
    wanted = expected(model, prompts)
    assert len(set(wanted[-1][-32:])) > 3
    assert generated(decoder_of(model), prompts) == wanted


def test_the_model_is_neither_changed_nor_kept():
    """It also has half weights, dropout, and fewer tokens than there are candidates."""
    model = tiny_llama(vocab_size=40, attention_dropout=0.5, num_hidden_layers=1)
    model = model.to(torch.bfloat16).train()
    decoder = decoder_of(model, Sizes(1, 1, 20))
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "sdpa")
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    prompts = prompts_of(4)
    assert generated(decoder, prompts, 16) == expected(model.float().eval(), prompts, 16)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_an_overflow_does_not_reach_the_next_text_in_its_row():
    model, bad_token = tiny_model("gpt2", num_hidden_layers=1, tie_word_embeddings=False), 33
    model.get_input_embeddings().weight.data[bad_token] = torch.inf
    decoder, prompts = decoder_of(model, Sizes(1, 4, 16)), prompts_of(3)
    for start in range(0, 16, 4):
        chunks = ([[bad_token] * 4], [start], [3])
        assert np.isnan(decoder.logits([np.array(x, np.int32) for x in chunks])).all()
    assert generated(decoder, prompts, 8) == expected(model, prompts, 8)


def test_a_model_that_a_step_gets_wrong_is_refused():
    model = tiny_llama()
    # This mixes neighbouring tokens outside the cache.
    model.model.norm.register_forward_hook(lambda _, __, x: x + x.roll(1, 1))
    with pytest.raises(CompileError, match=r"logits at position \d+ are off"):
        decoder_of(model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mamba", {}),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_state_than_keys_and_values_is_refused(family, settings):
    with pytest.raises(CompileError, match="holds each layer's keys and values"):
        decoder_of(tiny_model(family, **settings))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(CompileError, match="AutoModelForCausalLM"):
        decoder_of(tiny_llama().model)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mpt"])
def test_a_length_past_the_positions_is_refused(family):
    with pytest.raises(OptionError, match=f"max_length={POSITIONS} or less"):
        decoder_of(tiny_model(family), Sizes(1, 4, POSITIONS + 1))


def test_frequencies_that_depend_on_the_length_are_taken_only_while_they_stay():
    factors = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    longrope = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    with pytest.raises(OptionError, match="max_length=24 or less"):
        decoder_of(longrope)
    dynamic = tiny_llama(
        rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    )
    tokens = torch.tensor(prompts_of(24))
    for model in (longrope, dynamic):
        wanted = model(tokens).logits
        model(torch.ones(1, 2 * POSITIONS, dtype=torch.long))  # it leaves other frequencies
        step, _ = checked_step(working_copy(model, 24), 24, 2, 4, 8)
        torch.testing.assert_close(step.model(tokens).logits, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
class TestPretrained:
    PROMPTS = (
        "Once",
        "The capital of France is",
        "In 1969, after years of work and many failed tests,",
        "def mean(values):",
    )

    def reference(self, name, count):
        """The model, a padded batch, and transformers' greedy text for it."""
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        inputs = tokenizer(list(self.PROMPTS), padding=True, return_tensors="pt")
        arguments = {**inputs, "max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model, arguments, model.generate(**arguments)

    def test_greedy_text_is_that_of_transformers(self, name):
        model, arguments, wanted = self.reference(name, 32)
        with ipu_bridge.Generator(model, 128, len(wanted), device="simulator") as generator:
            assert generator.generate(**arguments).tolist() == wanted.tolist()

    def test_half_precision_mostly_picks_the_same_next_token(self, name):
        count = 64
        model, arguments, wanted = self.reference(name, count)
        paddings = (arguments["attention_mask"] == 0).sum(1)
        texts = [
            Text(row[padding:-count].tolist(), Following(row[-count:].tolist()))
            for row, padding in zip(wanted, paddings, strict=True)
        ]
        agreements = [text.chooser.agreements for text in texts]
        finish(decoder_of(model, Sizes(len(texts), 4, 128), precision="fp16"), texts)
        assert np.shape(agreements) == (len(texts), count)
        print(f"{name}: {np.sum(agreements)} of {np.size(agreements)} agree")
        assert np.mean(agreements) >= 0.98
