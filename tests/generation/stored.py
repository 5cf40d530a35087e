"""A saved generator that later releases must open, with the text that transformers gave.

`python -m tests.generation.stored` made both files. Do not make them again once they are released.
"""

import json
from pathlib import Path

import ipu_bridge
from tests.generation import vocabularies
from tests.generation.models import tiny_llama

FILE = Path(__file__).parent.parent / "released" / "generators_v2" / "llama.ipub"
RECORD = FILE.with_suffix(".json")
PROMPTS = ["a long way", "hi"]

if __name__ == "__main__":
    model = tiny_llama(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    tokenizer = vocabularies.metaspace()
    FILE.parent.mkdir(exist_ok=True)
    ipu_bridge.Generator(model, 48, 2, chunk_size=4, tokenizer=tokenizer).save(FILE)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8).tolist()
    RECORD.write_text(json.dumps({"tokens": tokens, "text": tokenizer.decode(tokens[0])}) + "\n")
