import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ipu_bridge import Error, FileError, InputError, OptionError
from ipu_bridge.frontends.transformers.pretrained import files_of
from ipu_bridge.generation.tokenizer import Tokenizer
from tests.generation import vocabularies

TEXTS = st.text(" t a.\né語🙂", max_size=12)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback", "metaspace"])
def pair(request):
    theirs = getattr(vocabularies, request.param)()
    theirs(["a", "b c"], padding="max_length", truncation=True, max_length=3)  # stays in its file
    return Tokenizer(files_of(theirs)), theirs


@pytest.fixture(scope="module")
def files():
    return files_of(vocabularies.byte_level())


def pieces_of(stream, tokens):
    return [*map(stream.add, tokens), stream.finish()]


@given(texts=st.lists(TEXTS, min_size=1, max_size=3))
def test_encoding_and_decoding_equal_transformers(pair, texts):
    ours, theirs = pair
    expected = theirs(texts, padding=True, return_tensors="np")
    for name, found in ours(texts).items():
        np.testing.assert_array_equal(found, expected[name])
    for skip in (False, True):
        row = expected["input_ids"][0]
        assert ours.decode(row, skip) == theirs.decode(row, skip_special_tokens=skip)


@given(prompt=TEXTS, rest=TEXTS)
@example(prompt="a", rest=" t éé🙂")
@example(prompt="🙂", rest="語 t")
@example(prompt="a", rest="</s> t  t")
def test_a_stream_continues_its_prompt(pair, prompt, rest):
    ours, theirs = pair
    first, then = theirs.encode(prompt), theirs.encode(rest, add_special_tokens=False)
    pieces = pieces_of(ours.stream(first), then)
    begun, whole = (theirs.decode(x, skip_special_tokens=True) for x in (first, first + then))
    assert begun + "".join(pieces) == whole
    assert pieces[-1] == ""


@given(tokens=st.lists(st.integers(0, 270), max_size=20))
def test_a_stream_of_any_bytes_loses_nothing(files, tokens):
    tokenizer = Tokenizer(files)
    assert "".join(pieces_of(tokenizer.stream(), tokens)) == tokenizer.decode(tokens, True)


def test_a_character_comes_with_its_last_byte_and_a_cut_one_at_the_end():
    tokenizer = Tokenizer(files_of(vocabularies.byte_fallback()))
    tokens = tokenizer.encode("té語")[:-1]
    assert pieces_of(tokenizer.stream(), tokens) == ["", "t", "", "é", "", "", "\ufffd" * 2]


@pytest.mark.parametrize("variables", [{}, {"tools": [{"name": "<é>", "about": "&"}]}])
def test_a_chat_equals_transformers(pair, variables):
    ours, theirs = pair
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"{{{{ 1 + 1 }}}} <{role}>"} for role in roles]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)
    assert ours.encode_chat(messages, **variables) == expected["input_ids"]


def test_a_message_may_come_in_parts(files):
    parts = [{"type": "text", "text": text} for text in ("hel", "lo")]
    in_parts = [{"role": "user", "content": parts, "name": None}]
    assert Tokenizer(files).encode_chat(in_parts) == Tokenizer(files).encode_chat(HELLO)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("encode_chat", "hello", "must be a list"),
        ("encode_chat", [], "must be a list"),
        ("encode_chat", ["hello"], "Message 0 must be a dict"),
        ("encode_chat", [{"role": "user"}], "content of message 0"),
        ("encode_chat", [{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
        ("encode_chat", [{"role": "user", "content": "", "name": object()}], "JSON"),
        ("encode_chat", [{"role": "cat", "content": ""}], "refuses these messages: unknown role"),
        ("encode", b"bytes", "Expected text"),
        ("encode", "a\ud800", "not valid Unicode at character 1"),
        ("decode", [[1, 2]], "one row"),
        ("decode", [-1], "one row"),
    ],
)
def test_bad_input_is_refused(files, method, argument, message):
    with pytest.raises(InputError, match=message):
        getattr(Tokenizer(files), method)(argument)


@pytest.mark.parametrize(
    ("template", "kind", "message"),
    [
        (b"{{ messages.__class__.__name__ }}", InputError, "unsafe"),
        (b"{{ messages.pop() }}", InputError, "unsafe"),
        (b"{% include 'other' %}", InputError, "failed"),
        (b"{% if %}", FileError, "not valid"),
        (b"", OptionError, "no chat template"),
    ],
)
def test_a_template_is_confined(files, template, kind, message):
    with pytest.raises(kind, match=message):
        Tokenizer(files | {"chat_template.jinja": template}).encode_chat(HELLO)


def test_what_is_missing_or_damaged_is_named(files, monkeypatch):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        with pytest.raises(FileError, match="damaged"):
            Tokenizer(files | {name: b"[1"})
    with pytest.raises(OptionError, match="tokenizer="):
        Tokenizer({})
    with pytest.raises(OptionError, match="AutoTokenizer"):
        Tokenizer({"source.spm": b""})
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(Error, match=r"ipu-bridge\[generate\]"):
        Tokenizer(files)
