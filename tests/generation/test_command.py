import io
import json
import zipfile

import pytest
import torch

from ipu_bridge import Generator
from ipu_bridge.cli import main
from ipu_bridge.cli.terminal import escaped_stdout, write_prose
from tests.generation import vocabularies
from tests.generation.models import tiny_llama
from tests.generation.stored import FILE

TOKENIZER = vocabularies.metaspace()


@pytest.fixture(scope="module")
def model():
    return tiny_llama(num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    path = str(folder / "g.ipub")
    assert main(["generate", str(folder), "--max-length", "40", "-o", path]) == 0
    return path


@pytest.fixture
def printed(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(words) == 0
        return capsys.readouterr().out

    return run


def new_tokens(model, prompt, **settings):
    return model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def test_a_chat_runs_to_the_end_of_the_cache(model, saved, printed):
    messages = [{"role": "user", "content": "hello"}]
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = new_tokens(model, prompt, max_length=40)
    text = TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert printed("generate", saved, "hello") == text + "\n"
    found = json.loads(printed("generate", saved, "hello", "--json"))
    assert (found["prompt_tokens"], found["tokens"], found["text"]) == (prompt, tokens, text)


def test_a_raw_prompt_is_continued_with_the_settings(model, saved, printed, monkeypatch):
    prompt = TOKENIZER.encode("once upon")
    tokens = new_tokens(model, prompt, max_new_tokens=12, repetition_penalty=3.0)
    monkeypatch.setattr("sys.stdin", io.StringIO("once upon\n"))
    flags = ["--raw", "--max-new-tokens=12", "--repetition-penalty=3"]
    whole = TOKENIZER.decode(prompt + tokens, skip_special_tokens=True)
    assert "once upon" + printed("generate", saved, "-", *flags) == whole + "\n"


def test_a_temperature_samples_and_a_seed_repeats(saved, printed):
    first, again, other = (
        printed("generate", saved, "hi", "--temperature=5", f"--seed={seed}") for seed in (1, 1, 2)
    )
    assert first == again != other
    assert printed("generate", saved, "hi", "--temperature=0") == printed("generate", saved, "hi")


def test_tied_weights_are_stored_once(model, saved):
    weights = 4 * model.num_parameters()
    embedding = 4 * model.get_input_embeddings().weight.numel()
    assert zipfile.ZipFile(saved).getinfo("weights.bin").file_size < weights + embedding / 2


def test_report_takes_a_saved_generator(printed, tmp_path):
    report = Generator.load(FILE).report(20)
    words = ["report", str(FILE), "--prompt-length=20"]
    assert printed(*words, "--html", str(tmp_path / "page.html")) == f"{report}\n"
    assert (tmp_path / "page.html").exists()
    found = json.loads(printed(*words, "--json"))
    assert found["time_to_first_token_s"] == report.time_to_first_token_s


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate"], "Give a prompt"),
        (["generate", "hi", "--precision=fp32"], "--precision cannot change it"),
        (["generate", "hi", "--top-p=2"], "top_p"),
        (["generate", "hi", "--max-new-tokens=100"], "max_length of 48"),
        (["generate", "hi" * 48], "no room"),
        (["generate", "-o", str(FILE)], "would overwrite"),
        (["report", "--max-batch"], "already compiled"),
        (["run"], "ipu-bridge generate"),
    ],
)
def test_a_wrong_command_is_explained(words, message, capsys):
    assert main([words[0], str(FILE), *words[1:]]) == 2
    assert message in capsys.readouterr().err


def test_generated_text_keeps_tabs_but_cannot_command_the_terminal(capsys):
    with escaped_stdout():
        write_prose("a\tb\x1b[2J\n")
    assert capsys.readouterr().out == "a\tb\\x1b[2J\n"
