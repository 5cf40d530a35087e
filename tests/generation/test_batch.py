"""Rows come and go at random, and each text must come out as it does alone."""

import random
import zlib

import numpy as np
import pytest

from ipu_bridge.errors import DeviceError
from ipu_bridge.generation.batch import RunningBatch, Text
from ipu_bridge.generation.decoder import Candidates, Sizes

VOCABULARY_SIZE = 11
UNWRITTEN = -1


def logits_after(source, tokens):
    """They depend on all that a model sees."""
    seed = zlib.crc32(repr((int(source), list(map(int, tokens)))).encode())
    return np.array(random.Random(seed).sample(range(VOCABULARY_SIZE), VOCABULARY_SIZE))


class HashingDecoder:
    """Its cache is the tokens themselves. It is its own encoder, and fails when it is told to."""

    def __init__(self, sizes, has_encoder):
        self.sizes, self.encoder = sizes, self if has_encoder else None
        self.encodings, self.fails = [], False
        self.reset()

    def reset(self):
        self.cache = np.full((self.sizes.rows, self.sizes.max_length), UNWRITTEN)
        self.sources = [0] * self.sizes.rows

    def encode(self, texts):
        self.encodings.append(sorted(texts))
        for row, inputs in texts.items():
            self.sources[row] = inputs["source"]

    def logits(self, chunks):
        if self.fails:
            self.fails, self.cache, self.sources = False, None, None
            raise DeviceError("The state is lost.")
        results = []
        for row, (tokens, start, last) in enumerate(zip(*chunks, strict=True)):
            self.cache[row, start : start + self.sizes.chunk_size] = tokens
            results.append(logits_after(self.sources[row], self.cache[row, : start + last + 1]))
        return np.array(results)

    def candidates(self, chunks):
        logits = self.logits(chunks)
        tokens = np.argsort(logits)[:, -3:]
        return Candidates(np.take_along_axis(logits, tokens, 1), tokens)


class BestAllowed:
    def __init__(self, allowed, count, needs_all_logits=False):
        self.allowed, self.count, self.needs_all_logits = allowed, count, needs_all_logits

    def from_candidates(self, logits, tokens):
        known = [pair for pair in zip(logits, tokens, strict=True) if pair[1] in self.allowed]
        return int(max(known)[1]) if known else None

    def from_logits(self, logits):
        return self.from_candidates(logits, range(VOCABULARY_SIZE))

    def finish_reason(self):
        self.count -= 1
        return None if self.count else "length"


def random_text(rng, max_length, has_encoder):
    """A text, and the tokens that it must end with."""
    tokens = rng.choices(range(VOCABULARY_SIZE), k=rng.randrange(1, max_length))
    allowed = rng.sample(range(VOCABULARY_SIZE), rng.choice([4, VOCABULARY_SIZE]))
    chooser = BestAllowed(allowed, rng.randint(1, max_length - len(tokens)), rng.random() < 0.1)
    source, alone = rng.randrange(1000) * has_encoder, list(tokens)
    for _ in range(chooser.count):
        alone.append(chooser.from_logits(logits_after(source, alone)))
    return Text(tokens, chooser, {"source": source}), alone


@pytest.mark.parametrize("has_encoder", [False, True])
def test_each_text_equals_itself_alone(has_encoder):
    for seed in range(100):
        rng = random.Random(seed)
        max_length = rng.randint(2, 12)
        sizes = Sizes(rng.randint(1, 4), rng.randint(1, max_length), max_length)
        decoder = HashingDecoder(sizes, has_encoder)
        expected = dict(random_text(rng, max_length, has_encoder) for _ in range(8))
        batch, waiting, running = RunningBatch(decoder), list(expected), []
        while waiting or running:
            while waiting and batch.free_rows and rng.random() < 0.6:
                running.append(waiting.pop())
                batch.admit(running[-1:])
            if running and rng.random() < 0.05:
                batch.release(abandoned := running.pop(rng.randrange(len(running))))
                expected[abandoned] = expected[abandoned][: len(abandoned.tokens)]
            lengths = {text: len(text.tokens) for text in running}
            decoder.fails = rng.random() < 0.05
            try:
                grown = batch.advance()
            except DeviceError:
                grown = []
            assert set(grown) == {t for t in running if len(t.tokens) > lengths[t]}, seed
            running = [text for text in running if not text.finish_reason]
            assert batch.free_rows == sizes.rows - len(running), seed
        assert [text.tokens for text in expected] == list(expected.values()), seed


def test_texts_admitted_between_two_steps_are_encoded_together_and_once():
    decoder = HashingDecoder(Sizes(3, 2, 16), has_encoder=True)
    batch = RunningBatch(decoder)
    for admitted in (2, 0, 1, 0):
        for _ in range(admitted):
            batch.admit([Text([1] * 5, BestAllowed(range(VOCABULARY_SIZE), 8), {"source": 7})])
        batch.advance()
    assert decoder.encodings == [[0, 1], [2]]
