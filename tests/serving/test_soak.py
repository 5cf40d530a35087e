"""One server under a long mix of good and bad clients on all three protocols, then SIGTERM."""

import contextlib
import itertools
import json
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

import ipu_bridge
from ipu_bridge import Generator
from tests.generation.models import tiny_llama
from tests.serving.running import serving
from tests.serving.test_grpc import eventually
from tests.serving.test_load import INFER, LOOKUP, message, misbehave
from tests.serving.test_openai import (
    MAX_LENGTH,
    TOKENIZER,
    answer,
    chat,
    client_of,
    continuation,
    text_of,
)

# The `openai` package deprecates completions, which other clients still use.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
REQUESTS, ROUNDS, CLIENTS, ROWS, NEW_TOKENS = 20_000, 5, 16, 4, 5
CHAT, MODEL_INFER = "/v1/chat/completions", "/inference.GRPCInferenceService/ModelInfer"
WORDS = ["hello", "the cat", "a b c d e f g", "why", "one two three", "hello hello world"]


def conversation(word):
    return [{"role": "user", "content": word}]


def chat_body(word, **fields):
    usual = {"model": "tiny", "messages": conversation(word), "max_tokens": NEW_TOKENS}
    return json.dumps(usual | fields)


def grpc_body(ids):
    tensor = {"name": "ids", "datatype": "INT64", "shape": [len(ids)]}
    return service_pb2.ModelInferRequest(
        model_name="lookup", inputs=[tensor], raw_input_contents=[np.int64(ids).tobytes()]
    ).SerializeToString()


def grpc_values(data):
    (raw,) = service_pb2.ModelInferResponse.FromString(data).raw_output_contents
    return np.frombuffer(raw, np.int64).tolist()


def streamed_text(body):
    *events, last = (x.removeprefix(b"data: ") for x in body.strip().split(b"\n\n"))
    assert last == b"[DONE]"
    return "".join(json.loads(x)["choices"][0]["delta"].get("content", "") for x in events)


class Clients:
    """Each public method makes one request, which its number varies, and checks the outcome."""

    def __init__(self, server, model, stack):
        self.server = server
        self.by_http = stack.enter_context(ipu_bridge.connect(server.url, "lookup"))
        self.by_grpc = stack.enter_context(ipu_bridge.connect(f"grpc://{server.grpc}", "lookup"))
        self.openai = stack.enter_context(client_of(server))
        self.channel = stack.enter_context(grpc.insecure_channel(server.grpc))
        self.chats = [(x, answer(model, conversation(x), NEW_TOKENS)) for x in WORDS]
        prompts = [TOKENIZER.encode(x) for x in WORDS]
        self.completions = [(x, continuation(model, x, NEW_TOKENS)) for x in prompts]
        assert len({text for _, text in self.chats + self.completions}) > len(WORDS)

    def good_http(self, number):
        ids = number + np.arange(1 + number % 11)
        assert np.array_equal(self.by_http(ids), ids * 3)

    def good_json(self, number):
        _, body = self.server.request(INFER, message([number]))
        assert json.loads(body)["outputs"][0]["data"] == [number * 3]

    def good_grpc(self, number):
        ids = number + np.arange(1 + number % 11)
        assert np.array_equal(self.by_grpc(ids), ids * 3)

    def good_chat(self, number):
        word, text = self.chats[number // 2 % len(WORDS)]
        fields = {"max_tokens": NEW_TOKENS, "stream": bool(number % 2)}
        assert text_of(chat(self.openai, conversation(word), **fields)) == text

    def good_completion(self, number):
        prompt, text = self.completions[number % len(WORDS)]
        reply = self.openai.completions.create(model="tiny", prompt=prompt, max_tokens=NEW_TOKENS)
        assert reply.choices[0].text == text

    def slow_http(self, number):
        body = self._slowly(INFER, message([number]))
        assert json.loads(body)["outputs"][0]["data"] == [number * 3]

    def slow_grpc(self, number):
        def late():
            time.sleep(0.05)
            yield grpc_body([number])

        assert grpc_values(self.channel.stream_unary(MODEL_INFER)(late(), 60)) == [number * 3]

    def slow_chat(self, number):
        word, text = self.chats[number % len(WORDS)]
        assert streamed_text(self._slowly(CHAT, chat_body(word, stream=True))) == text

    def vanishing_http(self, number):
        misbehave(self.server, 4 + number % 2)

    def vanishing_grpc(self, number):
        options = [("grpc.use_local_subchannel_pool", 1)]  # a connection of its own
        with grpc.insecure_channel(self.server.grpc, options) as channel:
            call = channel.unary_unary(MODEL_INFER).future(grpc_body([number]))
            time.sleep(number % 10 / 1000)
            call.cancel()

    def vanishing_chat(self, number):
        """Its text would fill all positions. It goes while it waits, or after the first token."""
        with contextlib.closing(self.server.connection()) as connection:
            body = chat_body("hello", max_tokens=None, stream=number % 3 > 0)
            connection.request("POST", CHAT, body)
            if number % 3 == 2:
                with connection.getresponse() as response:
                    assert all(response.readline() for _ in range(3))

    def malformed_http(self, number):
        if number % 5 < 4:
            misbehave(self.server, number % 5)
            return
        host, port = self.server.address.split(":")
        with socket.create_connection((host, port), 60) as connection:
            connection.sendall(b"\x00 not HTTP\r\n\r\n")
            assert b" 400 " in connection.recv(100)

    def malformed_grpc(self, number):
        body = [b"\xff" * 9, grpc_body([1])[:-3], grpc_body([2**16])][number % 3]
        with pytest.raises(grpc.RpcError) as refusal:
            self.channel.unary_unary(MODEL_INFER)(body, 60)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    def malformed_chat(self, number):
        bodies = ["{", chat_body(7), chat_body("hello", max_tokens=MAX_LENGTH)]
        assert self.server.request(CHAT, bodies[number % 3])[0] == 400

    def _slowly(self, path, body):
        with contextlib.closing(self.server.connection()) as connection:
            connection.request("POST", path, None, {"Content-Length": str(len(body))})
            for start in range(0, len(body), 30):
                time.sleep(0.01)
                connection.send(body[start : start + 30].encode())
            time.sleep(0.02)
            return connection.getresponse().read()


PERCENTAGES = {
    Clients.good_http: 25, Clients.good_json: 10, Clients.good_grpc: 35,
    Clients.good_chat: 8, Clients.good_completion: 4,
    Clients.slow_http: 2, Clients.slow_grpc: 2, Clients.slow_chat: 2,
    Clients.vanishing_http: 2, Clients.vanishing_grpc: 2, Clients.vanishing_chat: 2,
    Clients.malformed_http: 2, Clients.malformed_grpc: 2, Clients.malformed_chat: 2,
}  # fmt: skip


def soak(clients):
    """The server's resident bytes after each round."""
    kinds = [*Counter(PERCENTAGES).elements()] * (REQUESTS // 100)
    np.random.default_rng(0).shuffle(kinds)
    resident = []
    with ThreadPoolExecutor(CLIENTS) as threads:
        for numbers in np.split(np.arange(REQUESTS), ROUNDS):
            list(threads.map(lambda number: kinds[number](clients, number), numbers.tolist()))
            resident.append(clients.server.metric("process_resident_memory_bytes"))
    return resident


def steps_and_tokens(server):
    name = 'ipu_bridge_batch_requests_{}{{model="tiny"}}'
    return np.array([server.metric(name.format(part)) for part in ("count", "sum")])


def assert_every_row_is_free(clients):
    """Then as many texts as there are rows run side by side, and nothing runs beside them."""
    eventually(lambda: clients.server.metric("ipu_bridge_queued_requests") == 0)
    clients.good_chat(0)  # by its end, the server has seen the last client go
    before, length = steps_and_tokens(clients.server), 50
    chat(clients.openai, n=ROWS, max_tokens=length)
    steps, tokens = steps_and_tokens(clients.server) - before
    print(f"{ROWS} texts of {length} tokens: {steps:.0f} steps, {tokens:.0f} texts in all steps")
    assert steps < 1.5 * length
    assert tokens <= ROWS * (length + 10)  # reading the prompt takes steps too


def over_http(clients, path, body_and_check):
    """Yields after it has sent each request, and again after it has checked the answer."""
    with contextlib.closing(clients.server.connection()) as connection:
        connection.connect()
        connection.auto_open = False
        for number in itertools.count():
            body, is_right = body_and_check(number)
            connection.request("POST", path, body)
            yield "sent"
            assert is_right(connection.getresponse().read())
            yield "answered"
            if connection.sock is None:  # the server said that this answer was its last
                return


def tensors_over_http(clients):
    def body_and_check(number):
        return message([number]), lambda x: json.loads(x)["outputs"][0]["data"] == [number * 3]

    return over_http(clients, INFER, body_and_check)


def chats_over_http(clients):
    def body_and_check(number):
        word, text = clients.chats[number % len(WORDS)]
        return chat_body(word, stream=True), lambda x: streamed_text(x) == text

    return over_http(clients, CHAT, body_and_check)


def tensors_over_grpc(clients):
    for number in itertools.count():
        call = clients.channel.unary_unary(MODEL_INFER).future(grpc_body([number]), 60)
        yield "sent"
        assert grpc_values(call.result()) == [number * 3]
        yield "answered"


def stop_under_load(clients):
    """A request that was sent before the signal must be answered. A later one may be refused."""
    signalled, busy = threading.Event(), set()

    def work(index, kind):
        is_owed, late_answers = False, 0
        try:
            for event in kind(clients):
                is_owed = event == "sent" and not signalled.is_set()
                if event == "answered":
                    busy.add(index)
                    late_answers += signalled.is_set()
        except (ConnectionError, grpc.RpcError):
            assert signalled.is_set() and not is_owed
        return late_answers

    kinds = [tensors_over_http, tensors_over_grpc, chats_over_http] * 8
    with ThreadPoolExecutor(len(kinds)) as threads:
        workers = [threads.submit(work, *pair) for pair in enumerate(kinds)]
        try:
            eventually(lambda: len(busy) == len(kinds))
        finally:
            signalled.set()
            clients.server.process.terminate()
    late_answers = Counter()
    for kind, worker in zip(kinds, workers, strict=True):
        late_answers[kind.__name__] += worker.result()
    return late_answers


def test_mixed_clients_leave_memory_flat_and_sigterm_loses_no_request(tmp_path):
    model = tiny_llama(num_hidden_layers=1, max_position_embeddings=MAX_LENGTH)
    with Generator(model, MAX_LENGTH, ROWS, tokenizer=TOKENIZER) as generator:
        generator.save(tmp_path / "tiny.ipub")
    flags = ["--batch-size=8", "--max-body-bytes=65536", "--grpc-port=0"]
    with (
        serving(tmp_path, {"lookup": LOOKUP}, tmp_path / "tiny.ipub", *flags) as server,
        contextlib.ExitStack() as stack,
    ):
        clients = Clients(server, model, stack)
        resident = soak(clients)
        print("Resident MB after each round:", [round(x / 1e6, 1) for x in resident])
        assert max(resident) < resident[0] + 5e6
        assert_every_row_is_free(clients)
        late_answers = stop_under_load(clients)
        print("Answered after SIGTERM:", dict(late_answers))
        assert all(late_answers.values())
        assert server.process.wait(60) == 0
