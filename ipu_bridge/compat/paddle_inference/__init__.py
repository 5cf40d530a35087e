"""Paddle Inference's Python interface, which needs no Paddle."""

from __future__ import annotations

from typing import NoReturn

from ipu_bridge.compat.missing import not_provided
from ipu_bridge.compat.paddle_inference.config import Config, PrecisionType
from ipu_bridge.compat.paddle_inference.handles import DataType, Tensor, get_num_bytes_of_data_type
from ipu_bridge.compat.paddle_inference.predictor import Predictor, PredictorPool, create_predictor

__all__ = [
    "Config",
    "DataType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "Tensor",
    "create_predictor",
    "get_num_bytes_of_data_type",
]


def __getattr__(name: str) -> NoReturn:
    raise not_provided("paddle.inference", name)
