"""Every code block of the README and the manual, and every program in examples/."""

import re
import shutil

import numpy as np
import pytest

from tests.manual import stand_ins
from tests.manual.pages import DOWNLOAD, anchors, blocks, links
from tests.manual.reader import FORKS, ROOT, Reader

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# Each program's arguments, and a pattern for what it prints.
PROGRAMS = {
    "classify_digits.py": ("", r"(fp(32|16) on the \w+: 9[5-9]\.\d% of 360 digits right\n){2}"),
    "detect_objects.py": ("detector.onnx picture.png boxes.png", r"3: 0\.75 \[8, 4, 48, 24\]\n$"),
    "read_text.py": ("recogniser.onnx characters.txt picture.png", r"\naab\n$"),
    "train_digits.py": ("", r"Test accuracy: 9\d\.\d%"),
}
DOWNLOADING_PROGRAMS = {
    "finetune_minilm.py": ("", r"Test accuracy: (9\d|100)\.\d%"),
    "generate_text.py": ("", r"(?s)Paris.*> Name three planets"),
}
OTHER_PROGRAMS = {
    "make_digits_model.py": "makes the model of every page",
    "stock_popart.py": "needs the Poplar SDK",
}
# What the warm interpreter imports, if the code to be run has the word.
SLOW_IMPORTS = {
    "": ["ipu_bridge.api.compiling", "ipu_bridge.cli", "sklearn.neural_network"],
    "torch": ["torch._dynamo", "torch.onnx._internal.exporter._core"],
    "transformers": ["transformers.modeling_utils"],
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
    [*PROGRAMS, *(pytest.param(name, marks=pytest.mark.slow) for name in DOWNLOADING_PROGRAMS)],
)
def test_program(program, folder):
    arguments, expected = (PROGRAMS | DOWNLOADING_PROGRAMS)[program]
    stand_ins.write(folder)
    with Reader(folder, downloads=program in DOWNLOADING_PROGRAMS) as reader:
        reader.shell(f"python examples/{program} {arguments}")
    assert re.search(expected, reader.log.read_text())


def test_every_program_is_listed():
    listed = PROGRAMS | DOWNLOADING_PROGRAMS | OTHER_PROGRAMS
    assert {path.name for path in ROOT.glob("examples/*.py")} == set(listed)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/(\w+\.md)\)", PAGES["README.md"].read_text())
    assert {*listed, "README.md"} == set(PAGES)


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES.values():
        for link in links(page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.name}: {link}")
    assert not broken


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
