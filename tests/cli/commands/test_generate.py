import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvkeep.cli import main
from kvkeep.engines.transformers.commands import watcher
from kvkeep.inspection import snapshot_of
from tests.engines.transformers.models import byte_tokenizer, plain, tiny

DOCUMENT = "A line of a long document.\n" * 8
QUESTION = "What is this?"
PROMPT = f"{DOCUMENT}\n{QUESTION}"


@pytest.fixture
def generate(model):
    def run(*arguments, stdin=None):
        options = ["--model", model, "--max-new-tokens", 5]
        return CliRunner().invoke(main, ["generate", *map(str, [*options, *arguments])], stdin)

    return run


def greedy(text):
    tokenizer = byte_tokenizer()
    tokens = tokenizer(text, return_tensors="pt").input_ids
    return tokenizer.decode(plain(tiny(), tokens, max_new_tokens=5)[0, len(text) :])


def test_a_new_process_reuses_the_document(generate, model, tmp_path):
    (file := tmp_path / "document.txt").write_text(DOCUMENT)
    assert (
        json.loads(generate("--json", "--prompt-file", file, "Who?").stdout)["cached_tokens"] == 0
    )
    command = [sys.executable, "-m", "kvkeep", "generate", "--json", "--max-new-tokens", "5"]
    command += ["--model", model, "--prompt-file", file, QUESTION]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    assert answer.pop("ttft_s") > 0
    assert answer == {"text": greedy(f"<{PROMPT}>"), "prompt_tokens": 232, "cached_tokens": 208}
    assert str(tmp_path / "default-store") in done.stderr.splitlines()[0]
    assert "reused 208 of 232 prompt tokens" in done.stderr.splitlines()[-1]


def test_standard_output_holds_only_the_answer(generate, monkeypatch):
    monkeypatch.setattr(watcher, "_LONG_PREFILL", 0)
    result = generate(PROMPT)
    assert result.stdout == greedy(f"<{PROMPT}>") + "\n"
    assert "Reading the prompt" in result.stderr
    assert "reused 0 of 232 prompt tokens;" in result.stderr


def test_every_way_to_give_a_prompt_gives_the_same_tokens(generate, tmp_path):
    windows = ("\ufeff" + DOCUMENT.replace("\n", "\r\n")).encode()
    (file := tmp_path / "document.txt").write_bytes(windows)
    generate(PROMPT)
    for arguments, stdin in [
        (["--prompt-file", file, QUESTION], None),
        (["--prompt-file", "-", QUESTION], windows),
        (["--prompt-file", file, "-"], QUESTION + "\n"),
        (["-"], PROMPT),
    ]:
        answer = json.loads(generate("--json", *arguments, stdin=stdin).stdout)
        assert (answer["prompt_tokens"], answer["cached_tokens"]) == (232, 224)


def test_no_cache_neither_reads_nor_writes_the_store(generate, tmp_path):
    generate("--no-cache", PROMPT)
    assert not (tmp_path / "default-store").exists()
    generate(PROMPT)
    assert json.loads(generate("--no-cache", "--json", PROMPT).stdout)["cached_tokens"] == 0


def test_a_model_with_no_chat_template_gets_the_text_as_it_is(generate, model):
    (model / "chat_template.jinja").unlink()
    assert json.loads(generate("--json", PROMPT).stdout)["text"] == greedy(PROMPT)


def test_the_answer_ends_with_the_context(generate):
    assert len(json.loads(generate("--json", "x" * 296).stdout)["text"]) == 2


@pytest.mark.parametrize("cache", [[], ["--no-cache"]])
def test_a_draft_that_is_always_right_has_every_token_accepted(generate, cache, tmp_path):
    draft = tiny()
    draft.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0)
    draft.save_pretrained(tmp_path / "draft")
    result = generate("--json", "--draft-model", tmp_path / "draft", *cache, PROMPT)
    answer = json.loads(result.stdout)
    assert answer["text"] == greedy(f"<{PROMPT}>")
    # Five tokens take two steps: two drafts and a bonus, then one draft and a bonus.
    assert (answer["spec_accept_length"], answer["spec_accept_rate"]) == (2.5, 1)
    assert result.stderr.endswith("100% of drafted tokens accepted, 2.50 tokens a step\n")


@pytest.mark.parametrize("vocabulary", [256, 300])
def test_target_and_draft_are_both_restored(generate, model, vocabulary, tmp_path):
    tiny(seed=1, vocab_size=vocabulary).save_pretrained(draft := tmp_path / "draft")
    byte_tokenizer().save_pretrained(draft)
    for _ in range(2):
        assert generate("--draft-model", draft, PROMPT).stdout == greedy(f"<{PROMPT}>") + "\n"
    snapshot = snapshot_of()
    assert [snapshot.hit_rate(str(name)) for name in (model, draft)] == [224 / (2 * 232)] * 2


def test_prompt_lookup_gives_the_figures_that_the_store_has(generate, model):
    prompt = "".join(map(chr, range(33, 127)))
    options = ["--json", "--max-new-tokens", 40, prompt]
    answer = json.loads(generate("--prompt-lookup", *options).stdout)
    snapshot = snapshot_of()
    assert answer["spec_accept_length"] == round(snapshot.accept_length(str(model)), 4)
    assert answer["spec_accept_rate"] == round(snapshot.accept_rate(str(model)), 4)
    assert answer["text"] == json.loads(generate("--no-cache", *options).stdout)["text"]


def test_speculation_that_drafts_nothing_has_no_figures(generate):
    result = generate("--json", "--prompt-lookup", "--max-new-tokens", 1, "Hi")
    answer = json.loads(result.stdout)
    assert (answer["spec_accept_length"], answer["spec_accept_rate"]) == (None, None)
    assert "no tokens were drafted" in result.stderr


def test_a_recurrent_model_speculates_uncached_or_is_refused(generate, model):
    """Which it is depends on the version of Transformers."""
    (recurrent := tiny("falcon_h1")).save_pretrained(model)
    refused = hasattr(recurrent, "_is_stateful")
    expected = "cannot speculate" if refused else "verifies drafts with recurrent layers"
    assert expected in generate("--prompt-lookup", "Hi").stderr


def test_an_interrupted_answer_keeps_the_prompt(generate, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(watcher.Watcher, "on_finalized_text", interrupt)
        assert generate(PROMPT).exit_code == 1
    assert json.loads(generate("--json", PROMPT).stdout)["cached_tokens"] == 224


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt-file", "missing.txt"], "No such file"),
        (["--prompt-file", "model"], "Is a directory"),
        (["--prompt-file", "model/model.safetensors"], "not UTF-8"),
        (["caf\udce9"], "TEXT is not UTF-8"),
        ([" "], "the prompt is empty"),
        (["--model", "./no/such/model", "Hi"], "'./no/such/model': that folder does not exist"),
        (["--model", ".", "Hi"], "cannot load the model '.'"),
        (["--draft-model", "./no/such", "Hi"], "cannot load the model './no/such'"),
        (["--draft-model", "model", "--prompt-lookup", "Hi"], "not both"),
        (["x" * 298], "the prompt has 300 tokens"),
    ],
)
def test_a_mistake_gets_one_line(generate, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = generate(*arguments)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in line


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 48}])
def test_weights_that_do_not_fit_the_config_get_one_line(generate, model, change):
    tiny(**change).config.save_pretrained(model)
    (line,) = generate("Hi").stderr.splitlines()
    assert "do not fit its config" in line


def test_a_missing_tokenizer_gets_one_line(generate, model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    (line,) = generate("Hi").stderr.splitlines()
    assert "cannot load the tokenizer of" in line


def test_a_bad_setting_gets_one_line(generate, monkeypatch):
    monkeypatch.setenv("KVKEEP_DISK", "plenty")
    assert generate("Hi").stderr.startswith("Error: KVKEEP_DISK")


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "kvkeep", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "generate" in done.stdout
    assert "click" in imported
    assert not imported & {"torch", "numpy"}
