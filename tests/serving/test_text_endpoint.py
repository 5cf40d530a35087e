"""Requests that share a running batch. A gate lets each test decide when steps run."""

import asyncio
import contextlib
import json
import threading

import numpy as np
import pytest

from ipu_bridge import Generator
from ipu_bridge.errors import DeviceError, InputError, StoppedOnData
from ipu_bridge.generation.completions import TextRequest, TooLong
from ipu_bridge.generation.decoder import Decoder
from ipu_bridge.generation.tokenizer import Tokenizer
from ipu_bridge.serving.limits import Limits, Rejection
from ipu_bridge.serving.metrics import Metrics
from ipu_bridge.serving.text_endpoint import TextEndpoint
from tests.generation.stored import FILE, PROMPTS, RECORD

# What transformers gave for the stored generator, which has two rows.
RECORDED = dict(zip(PROMPTS, json.loads(RECORD.read_text())["tokens"], strict=True))


class Steps:
    """Stands between the batch and the device."""

    def __init__(self, monkeypatch):
        self.count, self.gate, self.tamper = 0, threading.Event(), lambda found: found
        self.gate.set()
        real = Decoder.candidates

        def candidates(decoder, chunks):
            self.count += 1
            assert self.gate.wait(60)
            return self.tamper(real(decoder, chunks))

        monkeypatch.setattr(Decoder, "candidates", candidates)

    async def begun(self):
        while not self.count:
            await asyncio.sleep(0.001)


@pytest.fixture
def steps(monkeypatch):
    return Steps(monkeypatch)


@pytest.fixture
def endpoint(steps):
    served = TextEndpoint("tiny", Generator.load(FILE), Limits(max_queue=2), Metrics())
    yield served
    steps.gate.set()
    served.close()


def request(prompt, new_tokens=8, **more):
    return TextRequest([prompt], max_new_tokens=new_tokens, **more)


def recorded(endpoint, prompt):
    whole = endpoint.generator.tokenizer.decode(RECORDED[prompt], skip_special_tokens=True)
    return whole.removeprefix(prompt)


async def read(reply):
    return "".join([piece.text async for piece in reply.pieces()])


async def text_of(endpoint, asked):
    async with endpoint.generating(asked) as reply:
        return await read(reply)


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario, 60))


def test_requests_that_leave_free_their_rows_and_their_places(endpoint, steps):
    async def scenario():
        steps.gate.clear()
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            await enter(endpoint.generating(request("other words", 30, texts_per_prompt=2)))
            await steps.begun()
            for _ in range(2):
                await enter(endpoint.generating(request("queued", 30)))
            with pytest.raises(Rejection, match="queue of 2 is full") as refusal:
                await enter(endpoint.generating(request("hi")))
            assert refusal.value.status == 429
        async with endpoint.generating(request("hi")) as reply:
            steps.gate.set()
            return await read(reply)

    assert run(scenario()) == recorded(endpoint, "hi")
    assert steps.count == 1 + 8


def test_a_request_joins_a_running_one_that_nobody_reads(endpoint, steps):
    async def scenario():
        steps.gate.clear()
        async with endpoint.generating(request("a long way")) as unread:
            await steps.begun()
            async with endpoint.generating(request("hi")) as reply:
                steps.gate.set()
                return await read(reply), await read(unread)

    assert run(scenario()) == (recorded(endpoint, "hi"), recorded(endpoint, "a long way"))
    assert steps.count == 10  # three for the longer prompt, and seven more tokens


def test_one_texts_overflow_fails_only_its_request(endpoint, steps):
    def spoil_first_row(found):
        logits = found.logits.copy()
        logits[0] = np.nan
        return found._replace(logits=logits)

    async def scenario():
        steps.gate.clear()
        steps.tamper = spoil_first_row
        async with endpoint.generating(request("a long way")) as spoilt:
            await steps.begun()
            async with endpoint.generating(request("hi")) as reply:
                steps.gate.set()
                with pytest.raises(StoppedOnData, match="NaN"):
                    await read(spoilt)
                return await read(reply)

    assert run(scenario()) == recorded(endpoint, "hi")


@pytest.mark.parametrize("faulty_steps", [{4}, {4, 5}])
def test_a_fault_of_the_device_gets_one_more_try(endpoint, steps, faulty_steps):
    def fail(found):
        if steps.count in faulty_steps:
            raise DeviceError("The link is down.")
        return found

    steps.tamper = fail
    if len(faulty_steps) > 1:
        with pytest.raises(DeviceError, match="link is down"):
            run(text_of(endpoint, request("hi")))
    assert run(text_of(endpoint, request("hi"))) == recorded(endpoint, "hi")
    assert endpoint.is_ready


def test_tokenizing_leaves_the_event_loop_free(endpoint, monkeypatch):
    threads, real = [], Tokenizer.encode

    def encode(*arguments):
        threads.append(threading.current_thread())
        return real(*arguments)

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with pytest.raises(TooLong, match="100,000 characters"):
        run(text_of(endpoint, request("a" * 100_000)))
    assert not threads
    with pytest.raises(InputError, match="tokens are 0 to 95"):
        run(text_of(endpoint, request([1, 96])))
    run(text_of(endpoint, request("hi")))
    assert threads and threading.current_thread() not in threads
