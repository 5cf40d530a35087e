"""Planning with automatic sharding, against lowering the same model."""

from __future__ import annotations

import time

import architectures

from ipu_bridge.base.options import Options
from ipu_bridge.dialect.values import dims
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.planner import products
from ipu_bridge.planner.plan import Plan

MODELS = {
    "ResNet-50": {"arch": "resnet50"},
    "BERT-large": {"layers": 24, "hidden": 1024, "heads": 16, "seq_len": 128, "head": "qa"},
}


def main() -> None:
    for name, sizes in MODELS.items():
        source, _ = architectures.build(sizes, 4, "float32")
        shapes = {value.name or "": dims(value) for value in source.graph.inputs}
        lowering, planning = [], []
        for _ in range(5):
            products.candidates.cache_clear()
            start = time.perf_counter()
            graph = lower(source, shapes, {}, Options()).model.graph
            lowering.append(time.perf_counter() - start)
            plan = Plan(graph, Options())
            plan.place()
            report = plan.report()
            planning.append(time.perf_counter() - start - lowering[-1])
        ratio = min(planning) / min(lowering)
        print(f"{name:<11} {report.num_ipus} IPU(s), {min(planning):.3f} s, {ratio:.2f}x lowering")


if __name__ == "__main__":
    main()
