"""Eight chats at once on a served generator, as a ratio to a generator made with batch_size=1.

Usage: python benchmarks/chat.py BATCH_OF_8.ipub BATCH_OF_1.ipub

Make each with `ipu-bridge generate MODEL --max-length 128 --batch-size N -o FILE`. The chats go
through the `openai` package, streamed. The peer runs them one by one in this process, so it pays
nothing for HTTP. Both times include reading the prompts.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
from harness import best_seconds

import ipu_bridge

TOPICS = ("the sea", "a city", "trains", "winter", "a garden", "the moon", "bread", "a violin")
CHATS = [[{"role": "user", "content": f"Write a long story about {x}."}] for x in TOPICS]
Result = tuple[str, int]  # a text and its number of tokens


@contextlib.contextmanager
def served(path: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "ipu_bridge", "serve", f"chat={path}", "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
                yield client
        finally:
            server.terminate()


def remote_chat(client: openai.OpenAI, new_tokens: int, messages: list[dict[str, str]]) -> Result:
    *chunks, last = client.chat.completions.create(
        model="chat",
        messages=messages,
        temperature=0,
        max_tokens=new_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    return "".join(x.choices[0].delta.content or "" for x in chunks), last.usage.completion_tokens


def local_chat(
    generator: ipu_bridge.Generator, new_tokens: int, messages: list[dict[str, str]]
) -> Result:
    prompt = generator.tokenizer.encode_chat(messages)
    (row,) = generator.generate(
        [prompt], attention_mask=[[1] * len(prompt)], max_new_tokens=new_tokens, do_sample=False
    )
    tokens = row[len(prompt) :]
    return generator.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)


def compare(batched: str, single: str, new_tokens: int, rounds: int) -> None:
    with (
        served(batched) as client,
        ipu_bridge.Generator.load(single) as generator,
        ThreadPoolExecutor(len(CHATS)) as pool,
    ):
        rivals = {
            "alone": lambda: list(map(partial(local_chat, generator, new_tokens), CHATS)),
            "together": lambda: list(pool.map(partial(remote_chat, client, new_tokens), CHATS)),
        }
        wanted, found = (rival() for rival in rivals.values())
        if found != wanted:
            raise SystemExit(f"The texts differ:\n{wanted}\n{found}")
        best = best_seconds(rivals, rounds, calls=1)
    tokens = sum(count for _, count in wanted)
    alone, together = (tokens / seconds for seconds in best.values())
    print(f"{len(CHATS)} chats, {tokens} new tokens, the same texts")
    print(f"{together:.1f} tokens/s, {together / alone:.2f}x the {alone:.1f} of batch_size=1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batched", help="a saved generator with batch_size=8")
    parser.add_argument("single", help="the same model with batch_size=1")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compare(arguments.batched, arguments.single, arguments.new_tokens, arguments.rounds)
