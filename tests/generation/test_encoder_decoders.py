"""`Generator.generate` for models with an encoder, against transformers' `generate`."""

import functools

import numpy as np
import pytest
import torch

import ipu_bridge
from ipu_bridge.dialect.values import dtype, origins
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.generation.batch import Blank
from ipu_bridge.generation.encoder import Encoder
from tests.generation import encoder_models as models
from tests.generation.test_generator import Recorder, another

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

MAX_LENGTH = 24
TEXTS = torch.tensor([[5, 6, 7, 1, 0, 0], [8, 9, 10, 11, 12, 1], [0, 0, 0, 0, 40, 1]])
MASK = (TEXTS != 0).long()
RECORDINGS = 3 * torch.randn(
    5, models.MEL_BINS, models.FRAMES, generator=torch.Generator().manual_seed(0)
)


@pytest.fixture(scope="module")
def built():
    """Gives a family's model and its generator, which has fewer rows than a call brings."""
    generators = []

    @functools.cache
    def build(family):
        model = models.tiny_whisper() if family == "whisper" else models.tiny_translator(family)
        generators.append(ipu_bridge.Generator(model, MAX_LENGTH, 2, device="simulator"))
        return model, generators[-1]

    yield build
    for generator in generators:
        generator.close()


def assert_same(model, generator, inputs, **arguments):
    ours, theirs = Recorder(), Recorder()
    result = generator.generate(inputs, streamer=ours, **arguments)
    assert result.dtype == torch.int64
    assert result.tolist() == model.generate(inputs, streamer=theirs, **arguments).tolist()
    assert ours.calls == theirs.calls
    return result


def ids(arguments):
    return "-".join(arguments)


@pytest.mark.parametrize("family", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "arguments",
    [
        {"attention_mask": MASK},
        {"max_length": 9},
        {"attention_mask": MASK, "max_new_tokens": MAX_LENGTH - 1, "repetition_penalty": 2.0},
        {"attention_mask": MASK, "eos_token_id": list(range(30)), "no_repeat_ngram_size": 1},
        {"decoder_input_ids": TEXTS[:, 3:] + 2, "max_new_tokens": 5},
        {"decoder_input_ids": torch.tensor([[0, 4]] * 3), "max_new_tokens": 5},
        {"forced_bos_token_id": 7, "decoder_start_token_id": 3, "max_new_tokens": 5},
    ],
    ids=ids,
)
def test_a_translator_gives_and_streams_what_transformers_does(built, family, arguments):
    result = assert_same(*built(family), TEXTS, **arguments)
    assert len(result.unique(dim=0)) > 1


@pytest.mark.slow
def test_keep_fp32_takes_the_layers_of_either_graph(built):
    def products(generator):
        entries = generator._engine.compiled.executable.entries.values()
        return [
            {
                origins(node)[0].name: dtype(node.outputs[0]).name
                for node in entry.variants[0].device_nodes
                if node.op_type == "MatMul"
            }
            for entry in entries
        ]

    model, generator = built("t5")
    step, encoder = products(generator)
    kept = {min(step.keys() - encoder.keys()), min(encoder.keys() - step.keys())}
    with ipu_bridge.Generator(
        model, MAX_LENGTH, 2, precision="fp16", keep_fp32=sorted(kept), device="simulator"
    ) as half:
        dtypes = [pair for graph in products(half) for pair in graph.items()]
    assert {kind for name, kind in dtypes if name in kept} == {"float32"}
    assert "float16" in {kind for name, kind in dtypes if name not in kept}


def test_padding_past_max_length_is_no_text(built):
    wide = torch.nn.functional.pad(TEXTS, (0, MAX_LENGTH))
    assert_same(*built("t5"), wide, attention_mask=(wide != 0).long(), max_new_tokens=3)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"language": "French", "max_new_tokens": 6},
        {"language": ["de", "<|en|>", "french", "en", "de"], "task": "translate"},
        {"task": "translate", "max_length": 7, "return_timestamps": False},
        {"forced_decoder_ids": [[1, models.GERMAN], [2, models.TRANSLATE]], "max_new_tokens": 6},
        {"begin_suppress_tokens": list(range(60)), "max_new_tokens": 6},
        {"suppress_tokens": list(range(40, models.STOP)), "max_new_tokens": 6},
        {"suppress_tokens": [*range(4, models.STOP), *range(models.START, models.STOP + 8)]},
        {"decoder_input_ids": torch.tensor([[7, models.START, 9]] * 5), "max_new_tokens": 6},
        {"temperature": 0.5, "top_k": 1, "max_new_tokens": 6},
        {"temperature": 0.0, "do_sample": True, "max_new_tokens": 6},
    ],
    ids=ids,
)
def test_whisper_gives_and_streams_what_transformers_does(built, arguments):
    assert_same(*built("whisper"), RECORDINGS, **arguments)


def test_detecting_languages_encodes_each_recording_once(built, monkeypatch):
    (model, generator), encoded, encode = built("whisper"), [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, x: encoded.extend(x) or encode(self, x))
    generator.generate(RECORDINGS.numpy(), max_new_tokens=1, streamer=(streamer := Recorder()))
    languages = [prompt[1] for prompt in streamer.calls[0][1]]
    assert languages == model.detect_language(RECORDINGS).tolist()
    assert len(set(languages)) > 1
    assert len(encoded) == len(RECORDINGS)


def test_a_language_outside_the_candidates_needs_all_logits():
    blank, logits = Blank(1, [3, 1]), np.array([9.0, 2.0, 8.0, 2.0, 0.0])
    assert blank.from_candidates(logits[[0, 2]], np.array([0, 2])) is None
    assert blank.from_candidates(logits[[0, 2, 3]], np.array([0, 2, 3])) is None
    assert blank.from_candidates(logits[::-1], np.arange(5)[::-1]) == blank.from_logits(logits) == 1


def test_a_model_of_english_alone_takes_no_language(built, monkeypatch):
    model, generator = built("whisper")
    own = {"is_multilingual": False, "forced_decoder_ids": [[1, models.NO_TIMESTAMPS]]}
    config = generator._engine.compiled.generation_config | own
    for name, value in own.items():
        monkeypatch.setattr(model.generation_config, name, value)
    for name in ("lang_to_id", "task_to_id"):
        monkeypatch.delattr(model.generation_config, name)
        del config[name]
    with another(generator, **config) as english:
        assert_same(model, english, RECORDINGS, max_new_tokens=5)
        with pytest.raises(OptionError, match="only transcribes English"):
            english.generate(RECORDINGS, language="fr")


def test_an_interrupt_while_encoding_leaves_the_generator_usable(built, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, generator = built("t5")
    with monkeypatch.context() as patch:
        patch.setattr(generator._engine._decoder.encoder, "_run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generator.generate(TEXTS)
    with pytest.raises(KeyboardInterrupt):
        generator.generate(TEXTS.flip(0), streamer=Recorder(interrupt))
    assert_same(model, generator, TEXTS, max_new_tokens=5)


@pytest.mark.parametrize(
    ("family", "arguments", "error", "message"),
    [
        ("t5", {"inputs": [5] * (MAX_LENGTH + 1)}, InputError, "25 tokens, past"),
        ("t5", {"max_new_tokens": MAX_LENGTH}, InputError, "grows to 25"),
        ("t5", {"inputs": None}, InputError, "needs the encoder's input_ids"),
        ("t5", {"inputs": RECORDINGS}, InputError, "got input_features"),
        ("t5", {"decoder_input_ids": [[0]]}, InputError, "has 1 rows"),
        ("t5", {"decoder_input_ids": TEXTS, "decoder_attention_mask": MASK}, InputError, "padding"),
        ("t5", {"language": "en"}, OptionError, "'language'"),
        ("whisper", {"return_timestamps": True}, OptionError, "return_timestamps=False"),
        ("whisper", {"generation_config": {"return_timestamps": True}}, OptionError, "timestamps"),
        ("whisper", {"prompt_ids": TEXTS[0]}, OptionError, "prompt_ids"),
        ("whisper", {"temperature": (0.0, 0.2)}, OptionError, "temperature"),
        ("whisper", {"language": "dutch"}, OptionError, "It has de, en, fr"),
        ("whisper", {"language": ["en"]}, InputError, "for 5 recordings"),
        ("whisper", {"task": "sing"}, OptionError, "task"),
        ("whisper", {"forced_decoder_ids": [[2, 5]]}, OptionError, "from 1 on"),
        ("whisper", {"forced_decoder_ids": [[1, 500]]}, OptionError, "tokens are 0 to 95"),
        ("whisper", {"max_new_tokens": MAX_LENGTH - 3}, InputError, "grows to 25"),
        ("whisper", {"inputs": RECORDINGS.repeat(1, 1, 2)}, InputError, "split a longer one"),
        ("whisper", {"inputs": RECORDINGS.log()}, InputError, "NaN"),
        ("whisper", {"inputs": TEXTS}, InputError, "takes input_features"),
    ],
)
def test_bad_calls_are_refused_before_any_work(
    built, monkeypatch, family, arguments, error, message
):
    _, generator = built(family)
    monkeypatch.setattr(generator._engine, "turn", None)
    with pytest.raises(error, match=message):
        generator.generate(**{"inputs": TEXTS if family == "t5" else RECORDINGS} | arguments)
