"""Save a family's cases as Paddle programs, with the results that Paddle itself computes.

    echo FAMILY FOLDER | python -m tests.frontends.paddle.export_cases

It answers each line with an exit status, so that all families share one import of Paddle.
Under Paddle 3 this writes PIR, and under Paddle 2 the legacy format. It does not import
ipu_bridge. PADDLE_CASES, a regular expression, selects cases by name.
"""

import importlib
import multiprocessing
import os
import re
import sys
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
import paddle

from tests.frontends.paddle.cases import CASES, LEGACY


def export(case, free, folder):
    main, startup = paddle.static.Program(), paddle.static.Program()
    feeds = {f"x{i}": array for i, array in enumerate(case.inputs)}
    with paddle.static.scope_guard(paddle.static.Scope()), paddle.utils.unique_name.guard():
        with paddle.static.program_guard(main, startup):
            inputs = [
                paddle.static.data(
                    name, [-1 if i in free else n for i, n in enumerate(a.shape)], a.dtype.name
                )
                for name, a in feeds.items()
            ]
            outputs = paddle.utils.flatten(case.function(*inputs))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        randomize(main, case.name)
        prefix = str(folder / "model")
        paddle.static.save_inference_model(prefix, inputs, outputs, executor, program=main)
        program, names, fetched = paddle.static.load_inference_model(prefix, executor)
        # Paddle's own conversion to numpy refuses a tensor with level-of-detail data.
        given = {name: feeds[name] for name in names}
        expected = [np.array(t) for t in executor.run(program, given, fetched, return_numpy=False)]
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "expected.npz", *expected)


def randomize(program, seed):
    """Fresh biases are 0 and norm scales 1, which would hide a dropped or swapped operand."""
    rng = np.random.default_rng(zlib.crc32(seed.encode()))
    for parameter in program.global_block().all_parameters():
        tensor = paddle.static.global_scope().find_var(parameter.name).get_tensor()
        before = np.array(tensor)
        if before.dtype.kind == "f":
            positive = before.size and (before == 1).all()
            after = (
                rng.uniform(0.5, 1.5, before.shape)
                if positive
                else rng.normal(0, 0.4, before.shape)
            )
            tensor.set(after.astype(before.dtype), paddle.CPUPlace())


def export_family(family, root):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the answers have standard output
    warnings.simplefilter("ignore")
    paddle.enable_static()
    importlib.import_module(f"tests.frontends.paddle.cases.{family}")
    for case in CASES:
        if re.search(os.environ.get("PADDLE_CASES", ""), case.name) and (
            case.legacy if LEGACY else case.pir
        ):
            for free in {(), case.free}:
                folder = Path(root, case.name + "-free" * bool(free) + "-refused" * case.refused)
                folder.mkdir(parents=True)
                try:
                    export(case, free, folder)
                except Exception:
                    (folder / "failure.txt").write_text(traceback.format_exc()[-1500:])


if __name__ == "__main__":
    for line in iter(sys.stdin.readline, ""):
        # A process for each family keeps their cases, and any crash of Paddle, apart.
        child = multiprocessing.get_context("fork").Process(
            target=export_family, args=line.rstrip("\n").split(" ", 1)
        )
        child.start()
        child.join()
        print(child.exitcode, flush=True)
