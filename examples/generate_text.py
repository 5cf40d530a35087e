"""Answer several prompts in one batch with a language model. Needs the `transformers` extra.

    python examples/generate_text.py ["A QUESTION" ...] [--model NAME_OR_FOLDER]

By default the model is SmolLM2-135M-Instruct, from the Hugging Face Hub.
"""

from __future__ import annotations

import argparse
import sys

import numpy as np

import ipu_bridge

QUESTIONS = ["What is the capital of France?", "Name three planets."]


def main(options: argparse.Namespace) -> None:
    with ipu_bridge.Generator(options.model, options.max_length, len(options.prompts)) as generator:
        tokenizer = generator.tokenizer
        if tokenizer.has_chat_template:
            chats = ([{"role": "user", "content": prompt}] for prompt in options.prompts)
            rows = [tokenizer.encode_chat(chat) for chat in chats]
        else:
            rows = [tokenizer.encode(prompt) for prompt in options.prompts]
        # Prompts are padded on the left, so that every answer begins in the same column.
        width = max(map(len, rows))
        tokens = generator.generate(
            [np.pad(row, (width - len(row), 0)).tolist() for row in rows],
            attention_mask=[[0] * (width - len(row)) + [1] * len(row) for row in rows],
            max_new_tokens=options.max_new_tokens,
        )
        for prompt, answer in zip(options.prompts, tokens[:, width:], strict=True):
            print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
        print(generator.report())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, default=128, help="of a prompt and its answer")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    try:
        main(parser.parse_args())
    except ipu_bridge.Error as error:
        sys.exit(str(error))
