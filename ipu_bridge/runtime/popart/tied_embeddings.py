"""Keep PopART from making a second copy of a table that is also a product's weight."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.values import constant, operands

# By default PopART folds the product's Transpose or Reshape of the table into a new constant.
OPTIONS = {"enableConstantFoldingOfMultipleConsumers": False}


def has_tied_embeddings(graph: ir.Graph) -> bool:
    tables = (operands(node)[0] for node in graph if node.op_type == "Gather")
    return any(
        reader.op_type in MATRIX_PRODUCTS
        for table in tables
        if constant(table) is not None
        for reader in table.consumers()
    )
