"""Damage saved models in seeded ways; each must compile or be refused as the user's fault.

    python -m tests.frontends.paddle.mutate COUNT

It runs under a memory cap, and an alarm stops a case that hangs.
"""

import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import ipu_bridge.api.compiling
from ipu_bridge.errors import CompileError, FileError, InputError, OptionError

SAVED = Path(__file__).with_name("saved")
USERS_FAULTS = (CompileError, FileError, InputError, OptionError)
MEMORY_CAP = 2 * 2**30
HUGE = [0, -1, -7, 2**20, 2**31 - 1, 2**31, 2**62, 2**64, 10**400]


def cut(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + (data[start + rng.randrange(1, 60) :] if rng.random() < 0.5 else b"")


def flip(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def huge(data, rng):
    if data.startswith(b"{"):
        found = rng.choice(list(re.finditer(rb"(?<=[\[,:])-?[\d.]+", data)))
        return data[: found.start()] + b"%d" % rng.choice(HUGE) + data[found.end() :]
    start, size = rng.randrange(len(data)), rng.choice([4, 8, 9])
    return data[:start] + b"\xff" * (size - 1) + b"\x7f" + data[start + size :]


def nest(data, rng):
    depth, start = rng.choice([50, 900, 100_000]), rng.randrange(len(data))
    if data.startswith(b"{"):
        found = rng.choice(list(re.finditer(rb'"D":([^\[{,}]+)', data)))
        return data[: found.start(1)] + b"[" * depth + b"]" * depth + data[found.end(1) :]
    return data[:start] + b"\x0b" * depth + data[start:]  # protobuf's "start group"


def retype(data, rng):
    if not data.startswith(b"{"):
        return flip(data, rng)
    found = rng.choice(list(re.finditer(rb'(?<=[\[,:])("[^"]*"|-?\d+|true|false)(?=[,\]}])', data)))
    other = rng.choice([b"null", b"[]", b"{}", b'""', b"1.5", b"true", b'"\\ud800"', b"NaN"])
    return data[: found.start()] + other + data[found.end() :]


def main(count):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    outcomes, slowest = Counter(), 0
    for seed in range(count):
        rng = random.Random(seed)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(SAVED / rng.choice(["pir", "legacy"]), folder, dirs_exist_ok=True)
            files = sorted(Path(folder).iterdir())
            victim = rng.choices(files, [1 if f.suffix == ".pdiparams" else 3 for f in files])[0]
            victim.write_bytes(
                rng.choice([cut, flip, huge, nest, retype])(victim.read_bytes(), rng)
            )
            signal.alarm(60)
            start = time.process_time()
            try:
                ipu_bridge.compile(folder, input_shapes={"x": (2, 2, 4, 4)})
                outcomes["compiled"] += 1
            except USERS_FAULTS as error:
                outcomes[type(error).__name__] += 1
            except Exception:
                outcomes["crashed"] += 1
                print(f"seed {seed}:", traceback.format_exc(limit=-2))
            slowest = max(slowest, time.process_time() - start)
    print(dict(outcomes), f"slowest {slowest:.2f} s")
    return outcomes["crashed"] > 0 or not outcomes["FileError"]


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
