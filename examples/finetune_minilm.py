"""Fine-tune MiniLM to tell which of two things a sentence asks for: a time, or a place.

    pip install huggingface_hub tokenizers
    python examples/finetune_minilm.py

The model is Xenova/all-MiniLM-L6-v2, from the Hugging Face hub. The sentences come from templates
written for this example, and those tested are about other subjects than those trained on.
"""

from __future__ import annotations

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ipu_bridge

REPOSITORY, LENGTH, BATCH = "Xenova/all-MiniLM-L6-v2", 16, 8
TEMPLATES = [
    ["when does the {} open", "what time is the {}", "how late is the {}", "is the {} on sunday"],
    ["where is the {}", "which street is the {} on", "how far is the {}", "take me to the {}"],
]
TRAINED_ON = ["museum", "concert", "market", "ferry", "library", "lecture"]
TESTED_ON = ["bakery", "match", "clinic", "parade"]


def classifier() -> onnx.ModelProto:
    """MiniLM with a new linear head on its first token."""
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    graph = model.graph
    head = np.random.default_rng(0).normal(0, 0.02, (384, 2)).astype(np.float32)
    for name, array in (("head", head), ("first", np.array(0))):
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    graph.node.append(
        onnx.parser.parse_node(f"token = Gather<axis = 1>({graph.output.pop().name}, first)")
    )
    graph.node.append(onnx.parser.parse_node("logits = MatMul(token, head)"))
    graph.output.append(onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, None))
    return model


def dataset(subjects: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding(length=LENGTH)
    pairs = [
        (t.format(s), label)
        for s in subjects
        for label, group in enumerate(TEMPLATES)
        for t in group
    ]
    encoded = tokenizer.encode_batch([text for text, _ in pairs])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        name: np.array([getattr(e, field) for e in encoded]) for name, field in fields.items()
    }
    return inputs, np.array([label for _, label in pairs])


def main() -> None:
    (inputs, labels), (test_inputs, test_labels) = dataset(TRAINED_ON), dataset(TESTED_ON)
    batches = [
        (
            {name: x[start : start + BATCH] for name, x in inputs.items()},
            labels[start : start + BATCH],
        )
        for start in range(0, len(labels), BATCH)
    ]
    trainer = ipu_bridge.Trainer(
        classifier(),
        example_inputs=batches[0][0],
        loss="cross_entropy",
        optimizer=ipu_bridge.AdamW(5e-5, max_grad_norm=1.0),
        frozen="embeddings.*",
        precision="fp16",
    )
    before = trainer.evaluate(test_inputs, test_labels)
    trainer.fit(batches, epochs=4)
    logits = ipu_bridge.compile(trainer, batch_size=BATCH)(**test_inputs)
    print(f"Test loss: {before:.3f} before, {trainer.evaluate(test_inputs, test_labels):.3f} after")
    print(f"Test accuracy: {(logits.argmax(1) == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
