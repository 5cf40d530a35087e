import pytest
import torch
import transformers

from ipu_bridge.compat.torch_compile import compiled_graphs

SENTENCES = [
    "Ada Lovelace loved London.",
    "Awful.",
    "The film that Pedro made in Madrid for Sony was long, dull and far too pleased with itself, "
    "and nobody in Berlin or Paris stayed to the end.",
    "What a fine day it was in Bristol!",
    "Nobody at the United Nations liked the soup.",
]
BACKEND = {"backend": "ipu_bridge", "options": {"buckets": {1: [16, 48]}}}


@pytest.fixture
def made():
    """Gives the calls of each model that was compiled in this test."""
    torch.compiler.reset()
    earlier = compiled_graphs()
    return lambda: [graph.calls for graph in compiled_graphs() if graph not in earlier]


def assert_same_answers(got, expected):
    assert len(got) == len(expected)
    for found, wanted in zip(got, expected, strict=True):
        assert found == wanted | {"score": pytest.approx(wanted["score"], abs=1e-4)}


def test_a_small_bert_in_a_pipeline(made):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "in", "was", "."]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.5,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    expected = transformers.pipeline("text-classification", model, tokenizer=tokenizer)(SENTENCES)
    compiled = torch.compile(model, **BACKEND)
    classify = transformers.pipeline("text-classification", compiled, tokenizer=tokenizer)
    assert_same_answers(classify(SENTENCES), expected)
    assert made() == [len(SENTENCES)]


def test_generate_with_its_cache(made):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5, eos_token_id=None
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(30, (1, 4))
    expected = model.generate(prompt, max_new_tokens=3)
    model.compile(backend="ipu_bridge")
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    assert sum(made()) == 3


@pytest.mark.slow
def test_sentiment_pipeline(made):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("sentiment-analysis", name)
    expected = classify(SENTENCES)
    assert {answer["label"] for answer in expected} == {"POSITIVE", "NEGATIVE"}
    classify.model.compile(**BACKEND)
    assert_same_answers(classify(SENTENCES), expected)
    assert made() == [len(SENTENCES)]


@pytest.mark.slow
def test_ner_pipeline(made):
    tag = transformers.pipeline("ner", "dslim/bert-base-NER")
    expected = [entity for entities in tag(SENTENCES) for entity in entities]
    assert {"B-PER", "B-LOC", "B-ORG"} <= {entity["entity"] for entity in expected}
    tag.model = torch.compile(tag.model, **BACKEND)
    assert_same_answers([entity for entities in tag(SENTENCES) for entity in entities], expected)
    assert made() == [len(SENTENCES)]


@pytest.mark.slow
def test_sentence_embeddings(made):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    sentences = [*SENTENCES, *SENTENCES[:3]]
    expected = encoder.encode(sentences, batch_size=3)
    encoder.compile(backend="ipu_bridge", options={**BACKEND["options"], "batch_size": 3})
    torch.testing.assert_close(encoder.encode(sentences, batch_size=3), expected, rtol=0, atol=1e-5)
    assert made() == [3]
