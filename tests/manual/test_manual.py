"""Every code block of the README and the manual, and every program in examples/."""

import re
import shutil

import numpy as np
import pytest

from tests.manual.pages import DOWNLOAD, NOT_RUN, blocks
from tests.manual.reader import FORKS, ROOT, Reader

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Each program's arguments and a pattern for what it prints, or the mark that a page would give it.
PROGRAMS = {
    "classify_digits.py": ("", r"(fp(32|16) on the \w+: 9[5-9]\.\d% of 360 digits right\n){2}"),
    "detect_objects.py": (NOT_RUN, "needs a model of PaddleDetection"),
    "finetune_minilm.py": (DOWNLOAD, r"100"),
    "make_digits_model.py": ("made.onnx", ""),
    "read_text.py": (NOT_RUN, "needs a model of PP-OCR"),
    "stock_popart.py": (NOT_RUN, "needs the Poplar SDK"),
    "train_digits.py": ("", r"Test accuracy: 9\d\.\d%"),
}
# What the warm interpreter imports, if the code to be run has the word.
SLOW_IMPORTS = {
    "": ["ipu_bridge.api.compiling", "ipu_bridge.cli", "sklearn.neural_network"],
    "torch": ["torch._dynamo", "torch.onnx._internal.exporter._core"],
    "paddle": ["paddle"],
}


def marked_blocks(page):
    return blocks(PAGES[page].read_text())


def page_cases():
    for page in PAGES:
        marks = {block.mark for block in marked_blocks(page)}
        if None in marks:
            yield pytest.param(page, False, id=page)
        if DOWNLOAD in marks:
            yield pytest.param(page, True, id=f"{page}-downloads", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def first_files(request, tmp_path_factory):
    """Starts the warm interpreter, and makes the files that every page may take for granted."""
    selected = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    pages = {case["page"] for case in selected if "downloads" in case}
    code = "".join(block.code for page in pages for block in marked_blocks(page))
    modules = [name for word, names in SLOW_IMPORTS.items() if word in code for name in names]
    FORKS.set_forkserver_preload(modules)
    folder = tmp_path_factory.mktemp("manual")
    for name in ("benchmarks", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    with Reader(folder) as reader:
        reader.shell("python examples/make_digits_model.py digits.onnx")
    np.save(folder / "image.npy", np.random.default_rng(0).random((1, 8, 8), np.float32))
    return folder


@pytest.fixture
def folder(first_files, tmp_path):
    return shutil.copytree(first_files, tmp_path / "reader", symlinks=True)


def follow(page_blocks, folder, downloads=False):
    with Reader(folder, downloads) as reader:
        for block in page_blocks:
            if block.mark is None or (downloads and block.mark == DOWNLOAD):
                reader.follow(block)
    return reader.log.read_text(errors="replace")


@pytest.mark.parametrize(("page", "downloads"), list(page_cases()))
def test_page(page, downloads, folder):
    printed = follow(marked_blocks(page), folder, downloads)
    print(printed)
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(name, marks=[pytest.mark.slow] if arguments == DOWNLOAD else [])
        for name, (arguments, _) in PROGRAMS.items()
        if arguments != NOT_RUN
    ],
)
def test_program(program, folder):
    arguments, expected = PROGRAMS[program]
    with Reader(folder, downloads=arguments == DOWNLOAD) as reader:
        reader.shell(f"python examples/{program} {arguments.removeprefix(DOWNLOAD)}")
    assert re.search(expected, reader.log.read_text())


def test_every_program_is_listed():
    assert {path.name for path in ROOT.glob("examples/*.py")} == set(PROGRAMS)


@pytest.mark.parametrize(
    "text",
    [
        "```python\n1 / 0\n```",
        "```sh\nfalse | cat\ntrue\n```",
        "```sh\nipu-bridge run missing.onnx image.npy\n```",
        "```sh\nipu-bridge serve missing.onnx &\n```",
        "```python\nprint('127.0.0.1:8000')\n```",
        "```bash\ntrue\n```",
        "<!-- not run: -->\n```sh\nfalse\n```",
        "<!-- not run: only the first -->\n```sh\ntrue\n```\n```sh\nfalse\n```",
    ],
)
def test_a_broken_page_fails(text, folder):
    with pytest.raises(AssertionError):
        follow(blocks(text), folder)


def test_blocks_share_names_files_and_variables(folder):
    text = """
```sh
export WORD='one
two'  # it's a comment
cat > note <<END
three
END
```
<!-- needs a download: a model -->
```sh
false
```
1. In a list:
   ```python
   import os
   ```
```python
print(os.environ["WORD"], open("note").read())
```
"""
    assert follow(blocks(text), folder).split() == ["one", "two", "three"]
