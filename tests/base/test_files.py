"""Saving: permissions, leftovers, and the faults of the file system."""

import multiprocessing
import os
import resource
import signal
from pathlib import Path

import onnx
import pytest

import ipu_bridge
from ipu_bridge.base.files import written_atomically
from tests.support import assert_close, normal, parse

X, W = normal(2, 64), normal(64, 64)
MODEL = parse("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, data=b"new"):
    with written_atomically(path) as file:
        file.write(data)


def listing():
    return sorted(path.name for path in Path().iterdir())


def writers():
    model = ipu_bridge.compile(MODEL)
    trainer = ipu_bridge.Trainer(MODEL, loss="mse", optimizer=ipu_bridge.SGD(0.1))
    return [model.save, model.export_onnx, model.report().to_html, trainer.save_checkpoint]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_keeps_permissions_and_links(mode):
    write("file", b"old")
    Path("file").chmod(mode)
    os.utime("file", (0, 0))
    Path("link").symlink_to("file")
    write("link")
    assert Path("file").stat().st_mode & 0o777 == mode
    assert Path("file").stat().st_mtime > 0
    assert (Path("file").read_bytes(), Path("link").is_symlink()) == (b"new", True)


def test_a_new_file_has_the_usual_permissions():
    write("file")
    Path("plain").touch()
    assert Path("file").stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.parametrize("name", ["m[1].ipub", "模" * 80])
def test_a_killed_saves_draft_is_cleared_and_a_live_one_is_not(name):
    def die_while_saving():
        with written_atomically(name):
            os.kill(os.getpid(), signal.SIGKILL)

    Path(".other.0123abcd.part").touch()
    child = multiprocessing.get_context("fork").Process(target=die_while_saving)
    child.start()
    child.join()
    assert len(listing()) == 2
    with written_atomically(name) as live:
        live.write(b"last")
        write(name)
    assert listing() == [".other.0123abcd.part", name]
    assert Path(name).read_bytes() == b"last"


def test_a_loop_of_links_is_a_file_error():
    Path("loop").symlink_to("loop")
    dump = lambda path: ipu_bridge.compile(MODEL, dump=path)  # noqa: E731
    for action in (*writers(), ipu_bridge.compile, ipu_bridge.load, dump):
        for path in ("loop", "loop/file"):
            with pytest.raises(ipu_bridge.FileError, match="loop"):
                action(path)


def test_a_write_that_finds_no_room_leaves_the_old_file():
    write("file", b"old")
    actions, limits = writers(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for action in actions:
        with pytest.raises(ipu_bridge.FileError, match="Cannot write file"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                action("file")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (listing(), Path("file").read_bytes()) == (["file"], b"old")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    onnx.save(MODEL, home / "m.onnx")
    ipu_bridge.compile("~/m.onnx", dump="~/dump").save(Path("~/m.ipub"))
    assert_close(ipu_bridge.load("~/m.ipub")(X), X @ W)
    for index, action in enumerate(writers()):
        action(f"~/{index}")
    assert (listing(), len(list(home.iterdir()))) == (["home"], 7)
