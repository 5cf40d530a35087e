"""The unmodified `openai` package against a served generator. transformers is the reference."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from onnx import parser

from ipu_bridge import Generator
from ipu_bridge.cli import main
from tests.generation import vocabularies
from tests.generation.models import tiny_llama
from tests.generation.stored import FILE
from tests.serving.running import serving

TOKENIZER = vocabularies.metaspace()
MAX_LENGTH, TOKEN = 2048, "sesame"
HELLO = [{"role": "user", "content": "hello"}]
NEGATE = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Neg(x) }'


@pytest.fixture(scope="module")
def model():
    return tiny_llama(num_hidden_layers=1, max_position_embeddings=MAX_LENGTH)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    """It has no stop token, and so many positions that a text outlasts a client."""
    path = tmp_path_factory.mktemp("generator") / "tiny.ipub"
    with Generator(model, MAX_LENGTH, 4, tokenizer=TOKENIZER) as generator:
        generator.save(path)
    return path


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "token").write_text(TOKEN)
    tensor_models = {"negate": parser.parse_model(NEGATE)}
    with serving(folder, tensor_models, saved, "--token-file", folder / "token") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


def client_of(server, key=TOKEN):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60)


def send(server, path, body=None):
    return server.request(path, body, {"Authorization": f"Bearer {TOKEN}"})


def metric(server, name):
    lines = send(server, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def chat_prompt(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def greedy(model, prompt, new_tokens, **settings):
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **settings)[0]


def answer(model, messages, new_tokens, **settings):
    prompt = chat_prompt(messages)
    tokens = greedy(model, prompt, new_tokens, **settings)[len(prompt) :]
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def continuation(model, prompt, new_tokens):
    whole = TOKENIZER.decode(greedy(model, prompt, new_tokens), skip_special_tokens=True)
    return whole.removeprefix(TOKENIZER.decode(prompt, skip_special_tokens=True))


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": messages, "max_tokens": 12} | fields
    )


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def test_generators_are_listed_beside_tensor_models(server, client):
    assert [(x.id, x.max_model_len) for x in client.models.list()] == [("tiny", MAX_LENGTH)]
    assert client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError) as refusal:
        chat(client, model="negate")
    assert refusal.value.code == "model_not_found"
    tensor = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1, -2]}
    _, body = send(server, "/v2/models/negate/infer", {"inputs": [tensor]})
    assert json.loads(body)["outputs"][0]["data"] == [-1, 2]


def test_a_call_by_the_wrong_api_is_told_the_right_one(server, client):
    with pytest.raises(openai.NotFoundError) as refusal:
        client.responses.create(model="tiny", input="hello")
    assert "POST to /v1/chat/completions" in refusal.value.body["message"]
    status, body = send(server, "/v2/models/tiny")
    assert status == 404 and "OpenAI's API" in body


def test_the_api_key_is_the_servers_token(server):
    with client_of(server, "wrong") as stranger:
        for call in (stranger.models.list, lambda: chat(stranger)):
            with pytest.raises(openai.AuthenticationError):
                call()


def test_a_chat_has_transformers_text_and_counts(model, client):
    parts = [{"type": "text", "text": text} for text in ("hel", "lo")]
    messages = [{"role": "user", "content": parts}]
    reply = chat(client, messages, temperature=0, max_tokens=None, max_completion_tokens=9)
    (choice,), usage, length = reply.choices, reply.usage, len(chat_prompt(HELLO))
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == answer(model, HELLO, 9)
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, 9)
    assert usage.total_tokens == length + 9


def test_a_stream_has_the_same_text_and_ends_with_the_counts(model, server, client):
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(x.delta.content or "" for x in choices) == answer(model, HELLO, 12)
    assert choices[0].delta.role == "assistant" and len(choices) > 3
    assert [x.finish_reason for x in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    fields = {"model": "tiny", "prompt": "hi", "stream": True}
    assert send(server, "/v1/completions", fields)[1].endswith("}\n\ndata: [DONE]\n\n")


def test_eight_chats_at_once_get_the_text_of_each_alone(model, client):
    chats = [[{"role": "user", "content": "word " * n + "xyz"[n % 3]}] for n in range(8)]

    def ask(n):
        return text_of(chat(client, chats[n], temperature=0, max_tokens=40 + n, stream=n % 2 == 0))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [answer(model, chats[n], 40 + n) for n in range(8)]
    assert len(set(together)) == 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about this route
@pytest.mark.parametrize("as_tokens", [False, True])
def test_a_completion_takes_one_prompt_or_many(model, client, as_tokens):
    texts = ["once upon", "a", "time"]
    tokens = [TOKENIZER.encode(text) for text in texts]
    wanted = [continuation(model, prompt, 16) for prompt in tokens]
    prompts = tokens if as_tokens else texts
    assert client.completions.create(model="tiny", prompt=prompts[0]).choices[0].text == wanted[0]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2)
    assert [(x.index, x.text) for x in reply.choices] == [(n, wanted[n // 2]) for n in range(6)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, tokens)), 96)
    streamed = [""] * 3
    for chunk in client.completions.create(model="tiny", prompt=prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted


def test_a_stop_string_ends_the_text_and_is_never_sent(model, client):
    whole = answer(model, HELLO, 30)
    stop, never = whole[9:14], whole[2:5] + "?"
    reply = chat(client, max_tokens=30, stop=[never, stop])
    assert text_of(reply) == whole[: whole.index(stop)]
    assert reply.choices[0].finish_reason == "stop" and reply.usage.completion_tokens < 30
    assert text_of(chat(client, max_tokens=30, stop=stop, stream=True)) == text_of(reply)
    assert text_of(chat(client, max_tokens=30, stop=whole[-3:] + "?", stream=True)) == whole


def test_sampling_follows_the_seed_and_the_settings(model, client):
    def sampled(**fields):
        return [x.message.content for x in chat(client, temperature=2, n=2, **fields).choices]

    first = sampled(seed=-1)
    assert first == sampled(seed=-1) != sampled(seed=2)
    assert first[0] != first[1] and sampled() != sampled()
    most_likely = [answer(model, HELLO, 12)] * 2
    assert sampled(top_p=0.001) == sampled(extra_body={"top_k": 1}) == most_likely
    penalized = chat(client, extra_body={"repetition_penalty": 3})
    assert text_of(penalized) == answer(model, HELLO, 12, repetition_penalty=3.0)


def test_fields_that_change_nothing_are_allowed(model, client):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logprobs": False, "tools": []}
    harmless = {"user": "me", "metadata": {"a": "b"}, "store": False, "stop": None, "n": 1}
    reply = chat(client, response_format={"type": "text"}, **neutral, **harmless)
    assert text_of(reply) == answer(model, HELLO, 12)


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": 0}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 129}, "n"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 3}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
    ],
)
def test_a_refusal_names_the_field(client, fields, blamed):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (blamed, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 100_000, 400, "not valid JSON"),
        ("[]", 400, "JSON object"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, 96]}, 400, "tokens are 0 to 95"),
        ({"prompt": [2**70]}, 400, "token ids"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"prompt": "a", "repetition_penalty": 0}, 400, "above 0"),
        ({"prompt": "a" * MAX_LENGTH}, 400, "maximum context length"),
        ({"prompt": "a", "max_tokens": MAX_LENGTH, "stream": True}, 400, "at most 2,046"),
        ({"prompt": "a" * 2**21}, 413, "limit for text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_in_openais_shape(server, body, status, words):
    body = {"model": "tiny", **body} if isinstance(body, dict) else body
    found, text = send(server, "/v1/completions", body)
    assert found == status and words in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_frees_its_rows(model, server, client, stream):
    def wait_for(name, value):
        deadline = time.monotonic() + 60
        while metric(server, name) != value:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    steps = 'ipu_bridge_batch_requests_count{model="tiny"}'
    gone = 'ipu_bridge_requests_total{model="tiny",status="499"}'
    steps_before, gone_before = metric(server, steps), metric(server, gone)
    body = json.dumps({"model": "tiny", "messages": HELLO, "n": 128, "stream": stream})
    with contextlib.ExitStack() as stack:
        for _ in range(2):  # the first takes every row, so the second never gets one
            connection = stack.enter_context(contextlib.closing(server.connection()))
            headers = {"Authorization": f"Bearer {TOKEN}"}
            connection.request("POST", "/v1/chat/completions", body, headers)
        wait_for("ipu_bridge_queued_requests", 2)
    wait_for(gone, gone_before + 2)
    assert text_of(chat(client)) == answer(model, HELLO, 12)
    assert metric(server, steps) - steps_before < 8 * MAX_LENGTH  # 64 times would end them all


def test_a_folder_is_compiled_and_sigterm_lets_its_texts_finish(model, tmp_path):
    prompt = chat_prompt(HELLO)
    tokens = greedy(model, prompt, 400)[len(prompt) :].tolist()
    last = max(set(tokens), key=tokens.index)  # the token whose first use is the latest
    model.save_pretrained(tmp_path / "tiny")
    TOKENIZER.save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny" / "generation_config.json").write_text(json.dumps({"eos_token_id": last}))
    flags = (tmp_path / "tiny", "--max-length=512", "--batch-size=2")
    with serving(tmp_path, {}, *flags) as server, client_of(server) as client:
        assert client.models.retrieve("tiny").max_model_len == 512
        stream = chat(client, max_tokens=None, n=4, stream=True)
        server.process.terminate()
        choices = [chunk.choices[0] for chunk in stream if chunk.choices[0].index == 3]
        assert server.process.wait(60) == 0
    wanted = TOKENIZER.decode(tokens[: tokens.index(last)], skip_special_tokens=True)
    assert "".join(x.delta.content or "" for x in choices) == wanted
    assert choices[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ([FILE, "--batch-size=8"], "already compiled"),
        ([FILE, "--max-length=8"], "Only a model of transformers takes --max-length"),
        (["owner/name", "--replicas=2"], "does not take --replicas"),
        (["missing/model.onnx"], "missing/model.onnx"),
    ],
)
def test_a_flag_that_no_model_takes_is_refused(words, refusal, capsys):
    assert main(["serve", *map(str, words), "--port=0"]) != 0
    assert refusal in " ".join(capsys.readouterr().err.split())
