"""`python -m ipu_bridge.compat` runs a script as Python would, with our poptorch."""

import importlib.util
import subprocess
import sys

WITH_A_WORKER = """
import multiprocessing, sys
import popart
from poptorch.optim import SGD

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=print, args=(SGD,))
    worker.start()
    worker.join()
    print(sys.argv[1:], int(popart.RecomputationType.Pipeline), sys.flags.bytes_warning)
    sys.exit(3)
else:
    import poptorch.enums
    print(poptorch.enums.__name__)
"""


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_a_script_and_its_workers_import_ours(tmp_path):
    (tmp_path / "a.py").write_text(WITH_A_WORKER)
    done = run("-bm", "ipu_bridge.compat", tmp_path / "a.py", "--help", "x")
    assert done.stdout.splitlines() == [
        "ipu_bridge.compat.poptorch.enums",
        "<class 'ipu_bridge.compat.poptorch.optim.SGD'>",
        "['--help', 'x'] 3 1",
    ]
    assert done.returncode == 3
    assert importlib.util.find_spec("poptorch") is None


def test_a_traceback_is_the_scripts_own(tmp_path):
    (tmp_path / "a.py").write_text("def fail():\n    1 / 0\nfail()\n")
    ours, plain = run("-m", "ipu_bridge.compat", tmp_path / "a.py"), run(tmp_path / "a.py")
    assert "ZeroDivisionError" in plain.stderr
    assert (ours.stderr, ours.returncode) == (plain.stderr, plain.returncode)


ASKS_POPDIST = """
import popdist, popdist.poptorch
popdist.init()
print(popdist.isPopdistEnvSet(), popdist.getInstanceIndex(), popdist.getNumInstances())
popdist.execute_on_instances({0}, print, "first")
popdist.execute_on_instances({1}, print, "second")
popdist.poptorch.Options()
"""


def test_popdist_answers_only_outside_poprun(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text(ASKS_POPDIST)
    alone = run("-m", "ipu_bridge.compat", tmp_path / "a.py")
    assert alone.stdout.splitlines() == ["False 0 1", "first"]
    assert "does not provide popdist.poptorch.Options" in alone.stderr
    for name in ("LOCAL_REPLICAS", "TOTAL_REPLICAS", "IPUS_PER_REPLICA"):
        monkeypatch.setenv(f"POPDIST_NUM_{name}", "2")
    monkeypatch.setenv("POPDIST_REPLICA_INDEX_OFFSET", "0")
    launched = run("-m", "ipu_bridge.compat", tmp_path / "a.py")
    assert launched.stdout == ""
    assert "does not provide popdist under poprun" in launched.stderr
