"""Train a small classifier of handwritten digits and write it as ONNX.

    python examples/make_digits_model.py digits.onnx

The images are the 8x8 digits of the UCI repository (Alpaydin and Kaynak), from scikit-learn.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
digits (float[batch, 8, 8] image) => (float[batch, 10] probabilities, int64[batch] digit) {
    pixels = Flatten(image)
    scores = Gemm(pixels, w0, b0)
    hidden = Relu(scores)
    logits = Gemm(hidden, w1, b1)
    probabilities = Softmax(logits)
    digit = ArgMax<axis=1, keepdims=0>(logits)
}
"""


def digits() -> list[NDArray]:
    """Training images, test images, training labels, test labels."""
    data = load_digits()
    images = (data.images / 16).astype(np.float32)
    return train_test_split(images, data.target, test_size=0.2, random_state=0)


def make_model(path: Path) -> None:
    images, _, labels, _ = digits()
    network = MLPClassifier([64], learning_rate_init=0.01, random_state=0)
    network.fit(images.reshape(-1, 64), labels)
    model = onnx.parser.parse_model(GRAPH)
    for layer, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{layer}"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(bias, f"b{layer}"))
    onnx.save(model, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a digit classifier as ONNX.")
    parser.add_argument("path", type=Path)
    make_model(parser.parse_args().path)
