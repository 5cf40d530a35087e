"""Opening a pretrained model, saving and loading a generator, and its report."""

import json
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ipu_bridge
from ipu_bridge import Error, FileError, Generator, OptionError
from ipu_bridge.frontends.transformers.pretrained import open_pretrained
from tests.generation import vocabularies
from tests.generation.encoder_models import tiny_translator
from tests.generation.models import tiny_llama, tiny_model
from tests.generation.stored import FILE, PROMPTS, RECORD
from tests.support import parse

EXPECTED = json.loads(RECORD.read_text())


def continuation(generator):
    return generator.generate(**generator.tokenizer(PROMPTS), max_new_tokens=8).tolist()


def rewritten(path, edit):
    """A copy of the stored file, after `edit(record, members)`."""
    with zipfile.ZipFile(FILE) as source, zipfile.ZipFile(path, "w") as copy:
        members = {name: source.read(name) for name in source.namelist()}
        manifest = json.loads(members["manifest.json"])
        edit(manifest["generator"], members)
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            copy.writestr(name, data)
    return path


def printed_without_torch(program):
    """The JSON that a program prints, in a process where torch and transformers cannot load."""
    prelude = "import json, sys; sys.modules.update(torch=None, transformers=None)"
    source = f"{prelude}\nimport ipu_bridge\n{textwrap.dedent(program)}"
    return json.loads(subprocess.check_output([sys.executable, "-c", source]))


def test_a_stored_generator_gives_transformers_text_without_torch():
    program = f"""
        from ipu_bridge.cli import main
        generator = ipu_bridge.Generator.load({str(FILE)!r})
        tokens = generator.generate(**generator.tokenizer({PROMPTS!r}), max_new_tokens=8)
        text = generator.tokenizer.decode(tokens[0])
        print("[", json.dumps(dict(tokens=tokens.tolist(), text=text)), ",")
        main(["generate", {str(FILE)!r}, "hi", "--top-p=0.9", "--max-new-tokens=2", "--json"])
        print(",")
        main(["report", {str(FILE)!r}, "--json"])
        print("]")
    """
    greedy, sampled_chat, report = printed_without_torch(program)
    assert greedy == EXPECTED
    assert len(sampled_chat["tokens"]) == 2
    assert report["cache_bytes"] == Generator.load(FILE).report().cache_bytes


def test_a_saved_encoder_decoder_translates_without_torch(tmp_path):
    model, tokenizer = tiny_translator("t5", num_layers=1), vocabularies.metaspace()
    path = str(tmp_path / "t5.ipub")
    with Generator(model, 12, 2, tokenizer=tokenizer) as generator:
        generator.save(path)
    program = f"""
        from ipu_bridge.cli import main
        generator = ipu_bridge.Generator.load({path!r})
        tokens = generator.generate(**generator.tokenizer({PROMPTS!r}), max_new_tokens=11)
        print("[", tokens.tolist(), ",", json.dumps(generator.report().to_json()), ",")
        main(["generate", {path!r}, {PROMPTS[0]!r}, "--raw", "--json"])
        print("]")
    """
    tokens, report, command = printed_without_torch(program)
    inputs = tokenizer(PROMPTS, padding=True, padding_side="right", return_tensors="pt")
    assert tokens == model.generate(**inputs, max_new_tokens=11).tolist()
    alone = model.generate(inputs.input_ids[:1], max_new_tokens=11)[0, 1:]
    assert command["tokens"] == alone.tolist()
    assert command["text"] == tokenizer.decode(alone, skip_special_tokens=True)

    rows, length, heads, width = 2, 12, 4, 8
    keys, padding = rows * heads * length * width * 4, rows * length * 4
    assert report["cache_bytes"] == 4 * keys + padding  # its own, the encoder's, and their values
    parts = report["encoder"]["latency_s"], report["reload_s"], report["step"]["latency_s"]
    assert report["time_to_first_token_s"] == pytest.approx(sum(parts))


def test_a_file_holds_nothing_of_earlier_texts(tmp_path):
    with Generator.load(FILE) as generator:
        generator.save(tmp_path / "before.ipub")
        continuation(generator)
        generator.save(tmp_path / "after.ipub")
    assert (tmp_path / "before.ipub").read_bytes() == (tmp_path / "after.ipub").read_bytes()
    manifest = json.loads(zipfile.ZipFile(tmp_path / "after.ipub").read("manifest.json"))
    assert {variable["offset"] for variable in manifest["variables"]} == {None}
    assert continuation(Generator.load(tmp_path / "after.ipub")) == EXPECTED["tokens"]


def test_each_kind_of_file_says_how_to_open_it(tmp_path):
    ipu_bridge.compile(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")).save(
        tmp_path / "model.ipub"
    )
    with pytest.raises(FileError, match=r"Open it with ipu_bridge\.load"):
        Generator.load(tmp_path)
    for opening in (ipu_bridge.load, Generator):
        with pytest.raises(FileError, match=r"Generator\.load"):
            opening(FILE)
    for foreign in (RECORD, Path(__file__).parent.parent / "api"):
        with pytest.raises(FileError, match=r"call ipu_bridge\.Generator"):
            Generator.load(foreign)


def test_a_cut_or_changed_file_is_refused(tmp_path):
    data, path = FILE.read_bytes(), tmp_path / "damaged.ipub"
    places = [1000, data.index(b"tokenizer/tokenizer.json") + 100]
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in [data[:10], data[:-30], *changed]:
        path.write_bytes(damaged)
        with pytest.raises(FileError, match="damaged"):
            Generator.load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"max_length": 1000},
        {"batch_size": 3},
        {"chunk_size": "4"},
        {"vocabulary_size": 0},
        {"generation_config": []},
        {"tokenizer_files": ["absent.json"]},
        {"tokenizer_files": None},
    ],
)
def test_a_wrong_record_is_refused(tmp_path, change):
    with pytest.raises(FileError, match="damaged"):
        Generator.load(rewritten(tmp_path / "g.ipub", lambda record, _: record.update(change)))


@pytest.mark.parametrize("name", ["../up.json", "/root.json", "a\\b", "a/../b", "line\n", ""])
def test_an_odd_member_name_is_refused(tmp_path, name):
    def add(record, members):
        record["tokenizer_files"].append(name)
        members[f"tokenizer/{name}"] = b"{}"

    with pytest.raises(FileError, match="not a plain name"):
        Generator.load(rewritten(tmp_path / "g.ipub", add))


def test_the_report_follows_from_the_step():
    generator = Generator.load(FILE)
    report = generator.report(prompt_length=9)
    rows, length, chunk_size, layers, heads, width = 2, 48, 4, 1, 2, 4
    assert report.cache_bytes == 2 * layers * rows * heads * length * width * 4
    assert report.tokens_per_second == pytest.approx(rows / report.step.latency_s)
    steps = np.ceil(9 / chunk_size)
    assert report.time_to_first_token_s == pytest.approx(steps * report.step.latency_s)
    assert str(report).startswith("Estimates") and report.to_json()["estimate"]
    with pytest.raises(OptionError, match="prompt_length"):
        generator.report(length)


def test_a_folder_and_a_model_loaded_from_it_have_its_tokenizer(tmp_path):
    tiny_llama().to(torch.bfloat16).save_pretrained(tmp_path)
    assert open_pretrained(tmp_path)[1] == {}
    vocabularies.metaspace().save_pretrained(tmp_path)
    model, files = open_pretrained(tmp_path)
    assert model.dtype == torch.float32
    assert {"tokenizer.json", "chat_template.jinja"} <= files.keys()
    assert open_pretrained(model)[1] == open_pretrained(tiny_llama(), tmp_path)[1] == files
    assert open_pretrained(tiny_llama())[1] == {}


def test_what_cannot_generate_is_refused(tmp_path, monkeypatch):
    model = tiny_llama()
    model.model.save_pretrained(tmp_path / "headless")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    transformers.BertForMaskedLM(tiny_model("bert").config).save_pretrained(tmp_path / "masked")
    (tmp_path / "coded").mkdir()
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "coded/config.json").write_text(json.dumps(config))
    for given, message in [
        (tmp_path / "headless", r"lacks 1 of the weights .* lm_head\.weight"),
        (tmp_path / "pickled", "Pickled weights are never read"),
        (tmp_path / "masked", "does not generate text"),
        (tmp_path / "coded", "code of its own"),
        (tmp_path / "absent", "no such folder"),
        (tmp_path, r"no config\.json"),
        (model.model, "AutoModelForCausalLM"),
        (torch.nn.ReLU(), "Expected a model of transformers"),
    ]:
        with pytest.raises(Error, match=message):
            open_pretrained(given)
    for tokenizer in (3, tmp_path):
        with pytest.raises(Error, match="tokenizer"):
            open_pretrained(model, tokenizer)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Error, match=r"ipu-bridge\[transformers\]"):
        open_pretrained(tmp_path / "headless")
