"""The sampler against the scores that transformers' `generate` makes of the same logits."""

from collections import Counter

import numpy as np
import pytest
import torch

from ipu_bridge.errors import DeviceError, InputError
from ipu_bridge.generation.decoder import CANDIDATES
from ipu_bridge.generation.sampling import Sampler
from ipu_bridge.generation.settings import Settings, settings_for
from tests.generation.models import VOCABULARY_SIZE, tiny_llama

NEW_TOKENS = 5
LIKELY = 6  # the first tokens get high logits, so that settings which name them have an effect


class DrawnByHand(Sampler):
    draw = 0.5

    def _draw(self):
        return self.draw


def sampler_for(tokens=(1,), padding=(), kind=Sampler, seed=0, **arguments):
    settings = settings_for(arguments, {}, VOCABULARY_SIZE)
    tokens = tokens if isinstance(tokens, list) else list(tokens)
    return kind(settings, tokens, padding, NEW_TOKENS, [seed], VOCABULARY_SIZE)


def random_logits(rng):
    logits = rng.normal(rng.choice([-6, 0]), 2, VOCABULARY_SIZE)
    logits[:LIKELY] += 4
    return logits.astype(np.float32)


def random_arguments(rng):
    def likely(count):
        return rng.choice(LIKELY, count, replace=False).tolist()

    eos, forced_bos, forced_eos, *suppressed = likely(LIKELY)
    possible = {
        "repetition_penalty": float(rng.choice([0.3, 0.8, 1.3, 5.0])),
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "bad_words_ids": [likely(2), likely(1), likely(2), likely(3)],
        "eos_token_id": [eos, VOCABULARY_SIZE - 1],
        "min_length": int(rng.integers(8)),
        "min_new_tokens": int(rng.integers(NEW_TOKENS)),
        "forced_bos_token_id": forced_bos,
        "forced_eos_token_id": [forced_eos, VOCABULARY_SIZE - 2],
        "suppress_tokens": suppressed[:1],
        "begin_suppress_tokens": suppressed[1:],
    }
    if do_sample := bool(rng.random() < 0.7):
        possible |= {
            "temperature": float(rng.choice([0.2, 0.7, 1.8])),
            "top_k": int(rng.choice([0, 1, 3, 20, 63, 64, 80, 500])),
            "top_p": float(rng.choice([0, 0.3, 0.9, 0.99])),
            "min_p": float(rng.choice([0.001, 0.1, 1])),
        }
    chosen = {name: value for name, value in possible.items() if rng.random() < 0.45}
    if {"top_p", "forced_eos_token_id"} <= chosen.keys():
        chosen["forced_eos_token_id"] = forced_eos  # two would tie, and torch's sort is not stable
    return chosen | {"do_sample": do_sample}


def candidates_of(logits, rng):
    """The device may return them in any order, and any of those that tie for the last place."""
    shuffled = rng.permutation(len(logits))
    tokens = rng.permutation(shuffled[np.argsort(-logits[shuffled], kind="stable")[:CANDIDATES]])
    return logits[tokens], tokens.astype(np.int32)


def test_each_token_has_the_probability_that_transformers_gives_it():
    model, rng = tiny_llama(num_hidden_layers=1), np.random.default_rng(0)
    model.lm_head.register_forward_hook(lambda *_: torch.tensor(random_logits(rng))[None, None])
    for _ in range(100):
        arguments = random_arguments(rng)
        padding = [0] * rng.choice([0, 0, 2])
        tokens = rng.integers(LIKELY, size=rng.choice([1, 1, 4])).tolist()
        result = model.generate(
            torch.tensor([padding + tokens]),
            attention_mask=torch.tensor([[0] * len(padding) + [1] * len(tokens)]),
            max_new_tokens=NEW_TOKENS,
            return_dict_in_generate=True,
            output_scores=True,
            output_logits=True,
            **arguments,
        )
        sampler = sampler_for(tokens, padding, DrawnByHand, **arguments)
        new = result.sequences[0, len(padding + tokens) :].tolist()
        for step, token in enumerate(new):
            logits, scores = result.logits[step][0].numpy(), result.scores[step][0]
            if arguments["do_sample"]:
                assert_draws_follow(sampler, logits, scores.double().softmax(0).numpy(), arguments)
            else:
                assert sampler.from_logits(logits) == token, arguments
            tokens.append(token)
            reason = "stop" if token in arguments.get("eos_token_id", []) else "length"
            assert sampler.finish_reason() == (reason if step == len(new) - 1 else None), arguments


def assert_draws_follow(sampler, logits, probabilities, arguments):
    """The tokens share out the draws from 0 to 1, in order. Both ends of some shares are tried."""
    ends, margin = np.cumsum(probabilities), 1e-5
    for token in np.argsort(-probabilities)[[0, 1, 2, 10, 40]]:
        if probabilities[token] > 2 * margin:
            for sampler.draw in (ends[token] - probabilities[token] + margin, ends[token] - margin):
                assert sampler.from_logits(logits) == token, arguments
    for sampler.draw in (0.0, np.nextafter(1, 0)):
        assert probabilities[sampler.from_logits(logits)] > 0, arguments


def test_candidates_give_the_token_that_all_the_logits_give():
    rng, outcomes = np.random.default_rng(1), Counter()
    for seed in range(1500):
        arguments, logits = random_arguments(rng), random_logits(rng)
        if seed % 3 == 0:
            logits = np.round(logits / rng.choice([1, 8, 50]))  # ties
        tokens = rng.integers(VOCABULARY_SIZE, size=rng.choice([1, 8, 150])).tolist()
        sampler = sampler_for(tokens, seed=seed, **arguments)
        token = sampler.from_candidates(*candidates_of(logits, rng))
        assert token in (None, sampler.from_logits(logits)), arguments
        outcomes[token is None] += 1
    assert min(outcomes[True], outcomes[False]) > 200


FALLING = np.linspace(9, -0.5, VOCABULARY_SIZE, dtype=np.float32)  # the first 64 are candidates
SAMPLED = {"do_sample": True}


@pytest.mark.parametrize(
    ("tokens", "arguments", "is_decided"),
    [
        ([1], {}, True),
        ([1], {"suppress_tokens": range(62)}, True),
        ([1], {"suppress_tokens": range(64)}, False),
        ([1], {"suppress_tokens": range(64), "forced_bos_token_id": 90}, True),
        (range(60), {"repetition_penalty": 50}, True),
        (range(64), {"repetition_penalty": 50}, False),
        ([5], {"repetition_penalty": 0.1}, True),
        ([70], {"repetition_penalty": 0.9}, True),
        ([70], {"repetition_penalty": 0.1}, False),
        ([70], {"repetition_penalty": 0.1, "suppress_tokens": [70]}, True),
        ([1], SAMPLED | {"top_p": 0.9}, True),
        ([1], SAMPLED | {"top_k": 63}, True),
        ([1], SAMPLED | {"top_k": 65}, False),
        (range(13), SAMPLED | {"repetition_penalty": 50}, True),
        (range(15), SAMPLED | {"repetition_penalty": 50}, False),
        ([1], SAMPLED | {"top_k": 0, "min_p": 0.1}, True),
        ([1], SAMPLED | {"top_k": 0, "min_p": 0.0001}, False),
        ([1], SAMPLED | {"top_k": 0, "min_p": 0.1, "top_p": 0.9}, False),
    ],
)
def test_candidates_decide_unless_another_token_could_matter(tokens, arguments, is_decided):
    sampler = sampler_for(tokens, **arguments)
    token = sampler.from_candidates(FALLING[:CANDIDATES], np.arange(CANDIDATES))
    assert token == (sampler.from_logits(FALLING) if is_decided else None)
    assert not (is_decided and sampler.needs_all_logits)


def test_sampling_among_all_tokens_asks_for_all_logits_unless_all_are_candidates():
    assert sampler_for(do_sample=True, top_k=None).needs_all_logits
    small = Sampler(Settings(do_sample=True), [1], [], NEW_TOKENS, [0], vocabulary_size=10)
    assert not small.needs_all_logits
    assert small.from_candidates(FALLING[:10], np.arange(10)) == small.from_logits(FALLING[:10])


def test_draws_are_uniform_over_seeds_and_over_positions():
    probabilities = np.array([0.5, 0.3, 0.2])
    logits = np.r_[np.log(probabilities), np.full(VOCABULARY_SIZE - 3, -np.inf)]
    over_seeds = [sampler_for(seed=s, do_sample=True).from_logits(logits) for s in range(1000)]
    sampler = sampler_for(over_positions := [0], do_sample=True)
    for _ in range(999):
        over_positions.append(sampler.from_logits(logits))
    for tokens in (over_seeds, over_positions):
        np.testing.assert_allclose(np.bincount(tokens) / 1000, probabilities, atol=0.05)


def test_top_p_keeps_only_as_many_equal_tokens_as_it_needs():
    sampler = sampler_for(kind=DrawnByHand, do_sample=True, top_k=0, top_p=0.1)
    drawn = set()
    for sampler.draw in np.arange(100) / 100:
        drawn.add(sampler.from_logits(np.zeros(VOCABULARY_SIZE)))
    assert len(drawn) == np.ceil(0.1 * VOCABULARY_SIZE)


@pytest.mark.parametrize("temperature", [1e-6, 1e-45, 5e-324])
def test_a_tiny_temperature_is_greedy(temperature):
    assert sampler_for(do_sample=True, temperature=temperature).from_logits(FALLING[::-1]) == 95


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_logits_that_overflowed_give_no_token(fault):
    logits = np.r_[FALLING[1:], fault]
    with pytest.raises(DeviceError, match="NaN or infinite"):
        sampler_for().from_logits(logits)
    with pytest.raises(DeviceError, match="NaN or infinite"):
        sampler_for().from_candidates(logits[-CANDIDATES:], np.arange(CANDIDATES))


def test_settings_that_forbid_every_token_give_none():
    with pytest.raises(InputError, match="forbid them all"):
        sampler_for(suppress_tokens=range(VOCABULARY_SIZE)).from_logits(FALLING)
