import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "planner_accuracy.py"
GPT = {"arch": "gpt2", "layers": 2, "hidden": 32, "heads": 2, "vocab": 99, "seq_len": 8}


def operator(op_type, *shapes, **more):
    roles = zip(shapes, ("activation", "weight"), strict=False)
    return {"op": {"type": op_type, "inputs": [{"shape": s, "role": r} for s, r in roles]}, **more}


def test_an_odd_record_costs_no_other_its_prediction(tmp_path):
    training = {"model": GPT | {"head": "lm"}, "phase": "training", "num_ipus": 3}
    good = {
        "view": operator("Transpose", [8, 8]),
        "bias": operator("Add", [8, 8], [8, 1]),
        "factor": operator("Mul", [8, 8], [], options=None),
        "summed": operator("MatMul", [8, 8], [8, 8], phase="fwd+bwd+wu"),
        "trained": operator("MatMul", [8, 8], [8, 8], phase="training"),
        "head apart": training | {"options": {"layers_per_ipu": [0, 2, 0], "unknown": 1}},
        "head with layers": training | {"options": {"layers_per_ipu": [0, 2]}},
    }
    bad = {
        "bare": {},
        "unknown": operator("Nope", [8]),
        "float8": {"model": GPT, "dtype": "float8"},
    }
    records = [{"id": name, **record} for name, record in (bad | good).items()]
    (tmp_path / "r.json").write_text(json.dumps({"records": records}))
    command = [sys.executable, SCRIPT, tmp_path / "r.json", "--predict"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found.keys() == good.keys()
    cycles = {name: figures["cycles"] for name, figures in found.items()}
    assert cycles["view"] == 0 < min(cycles["bias"], cycles["factor"])
    assert cycles["trained"] == cycles["summed"]
    assert cycles["head apart"] > cycles["head with layers"]
