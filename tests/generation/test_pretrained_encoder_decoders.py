"""T5-small and Whisper-tiny from the Hub, against transformers."""

import functools

import numpy as np
import pytest
import transformers

import ipu_bridge

pytestmark = pytest.mark.slow

T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
NEW_TOKENS = 32
LENGTHS = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
SENTENCES = [
    "translate English to German: The house by the river is old, but the family who bought it "
    "last year has repaired the roof and planted many trees in the garden behind it.",
    "translate English to French: Good morning, my friend.",
    "summarize: The storm closed the harbour for three days. Fishermen stayed at home, ferries "
    "were cancelled, and the island's shops ran out of bread and milk before boats came again.",
    "translate English to Romanian: We will meet at the station at nine, and take the first "
    "train to the mountains if the weather is good.",
]


def hummed(seconds, pitch, rate=16_000):
    """Syllables of a voice-like tone."""
    time = np.arange(seconds * rate) / rate
    phase = 2 * np.pi * pitch * (time + 0.02 * np.sin(5 * time))
    return 0.1 * np.sin(9 * time) ** 2 * sum(np.sin(k * phase) / k for k in range(1, 12))


@functools.cache
def reference(name):
    """The model, a batch of inputs of different lengths, and transformers' result for them."""
    if name == T5:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    else:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        sounds = [hummed(2, 120), hummed(7, 210)]
        inputs = extractor(sounds, sampling_rate=16_000, return_tensors="pt")
    return model, inputs, model.generate(**inputs, **LENGTHS)


class Follower:
    """Notes what a text's own chooser picks, and goes on with the reference's token."""

    needs_all_logits = False

    def __init__(self, chooser, wanted):
        self._chooser, self._wanted, self.agreed = chooser, wanted, []
        self.finish_reason = chooser.finish_reason

    def from_candidates(self, logits, tokens):
        token = self._chooser.from_candidates(logits, tokens)
        return None if token is None else self._follow(token)

    def from_logits(self, logits):
        return self._follow(self._chooser.from_logits(logits))

    def _follow(self, token):
        wanted = self._wanted[len(self.agreed)]
        self.agreed.append(token == wanted)
        return wanted


@pytest.mark.parametrize("name", [T5, WHISPER])
def test_greedy_text_equals_transformers(name):
    model, inputs, wanted = reference(name)
    with ipu_bridge.Generator(model, 64, len(wanted), device="simulator") as generator:
        assert generator.generate(**inputs, **LENGTHS).tolist() == wanted.tolist()
    assert wanted.shape[1] >= NEW_TOKENS


@pytest.mark.parametrize("name", [T5, WHISPER])
def test_next_tokens_agree_in_half_precision(name, record_property):
    model, inputs, wanted = reference(name)
    with ipu_bridge.Generator(
        model, 64, len(wanted), precision="fp16", device="simulator"
    ) as generator:
        engine = generator._engine
        settings = engine.settings(LENGTHS)
        texts = [engine.text(p, settings, [0]) for p in engine.prompts(inputs, settings)]
        for text, row in zip(texts, wanted[:, -NEW_TOKENS:].tolist(), strict=True):
            text.chooser = Follower(text.chooser, row)
        with engine.turn() as batch:
            batch.admit(texts)
            while not batch.is_empty:
                batch.advance()
    agreed = np.array([text.chooser.agreed for text in texts])
    record_property("agreed", f"{agreed.sum()} of {agreed.size}")
    assert agreed.mean() >= 0.98
