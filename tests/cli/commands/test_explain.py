import json

import pytest
from click.testing import CliRunner

from kvkeep import Model, Store
from kvkeep.cli import main
from tests.engine import MODEL, Engine, prompt

PROMPT = prompt(1, 32)
BRANCH = PROMPT[:50] + prompt(2, 9)
DOCUMENT = "A line of a long document.\n" * 8


@pytest.fixture
def store(open_store):
    store = open_store()
    engine = Engine(store)
    engine.load(PROMPT)
    engine.save(PROMPT)
    engine.load(PROMPT)
    engine.load(BRANCH)
    store.flush()
    return store


@pytest.fixture
def explain(cli):
    def run(model, *arguments):
        (found,) = cli("explain", "--json", "--model", model, *arguments)["identities"]
        return found["hit_tokens"], found["miss"] and found["miss"]["reason"]

    return run


def test_recent_requests_come_with_their_reasons(cli, store):
    requests = cli("explain", "--json")
    assert [(r["restored_tokens"], r["miss"] and r["miss"]["reason"]) for r in requests] == [
        (0, "never_seen"),
        (128, None),
        (48, "diverged"),
    ]
    assert cli("explain", "--json", "--last", 1) == requests[-1:]
    assert "leaves a stored prompt in the block of tokens 48 to 51" in cli("explain")


def test_recent_requests_of_one_model(cli, store):
    Engine(store, model=Model("other", "w")).load(PROMPT)
    store.flush()
    assert [r["model"] for r in cli("explain", "--json", "--model", "other")] == ["other"]


def test_a_prompt_is_explained_under_each_identity_and_not_counted(cli, store):
    Engine(store, model=Model(MODEL.name, "tuned"))
    store.flush()
    text = cli("explain", "--model", MODEL.name, "--token-ids", "-", stdin=str(BRANCH))
    assert "the prompt is stored under weights 'weights' (here 'tuned')" in text
    assert "48 of 86 prompt tokens would be restored" in text
    assert len(cli("explain", "--json")) == 3


def test_a_tenant_sees_only_its_own(explain, store):
    Engine(store).save(PROMPT[:40], "tenant")
    store.flush()
    assert explain(MODEL.name, "--token-ids", PROMPT) == (127, None)
    assert explain(MODEL.name, "--token-ids", PROMPT, "--salt", "tenant") == (40, "never_seen")


def test_keys_that_an_engine_made_are_not_called_a_miss(explain, store):
    Engine(store, model=Model("served", "w", config={"engine": "sglang 0.5.23"}))
    store.flush()
    assert explain("served", "--token-ids", PROMPT) == (None, None)


def test_what_generate_stored_is_found(cli, explain, folder, model, tmp_path):
    file = tmp_path / "document.txt"
    file.write_text(DOCUMENT.replace("\n", "\r\n"), encoding="utf-8-sig")

    def generate(question):
        argv = ["generate", "--json", "--max-new-tokens=1", f"--model={model}", question]
        variables = {"KVKEEP_DIR": str(folder)}
        result = CliRunner().invoke(main, [*argv, f"--prompt-file={file}"], env=variables)
        return json.loads(result.stdout)["cached_tokens"]

    generate("What is this?")
    assert explain(model, "--prompt-file", file, "What is this?") == (224, None)
    assert explain(model, "--raw", f"<{DOCUMENT}\nWhat is this?>") == (224, None)
    assert explain(model, "--raw", "--prompt-file", file) == (0, "never_seen")
    assert "CRLF" in cli("explain", "--model", model, "--raw", "--prompt-file", file)
    assert explain(model, "--prompt-file", file, "Who wrote it?") == (208, "diverged")
    assert generate("Who wrote it?") == 208


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["Hello"], 2, "a prompt needs --model"),
        (["--model", "nobody", "Hello"], 1, "it has 'org/model'"),
        (["--model", MODEL.name, "--token-ids", "1 two"], 1, "'two' is not a token id"),
        (["--model", MODEL.name, "--token-ids", str(2**32)], 1, "integers from 0 to"),
        (["--model", MODEL.name, "--salt", "s"], 1, "the prompt is empty"),
        (["--model", MODEL.name, "--prompt-file", "absent"], 1, "cannot read 'absent'"),
    ],
)
def test_mistakes_are_named(cli, store, arguments, status, message):
    assert message in cli("explain", *arguments, status=status)


def test_a_prompt_that_only_the_remote_holds(explain, open_store, tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_REMOTE", f"{tmp_path.as_uri()}/shared?timeout=20s")
    with Store(tmp_path / "another machine", "16MiB", 0) as other:
        Engine(other).save(PROMPT, "tenant")
    with open_store() as store:
        Engine(store)
    asked = MODEL.name, "--token-ids", PROMPT
    assert explain(*asked, "--salt", "tenant") == (127, None)
    assert explain(*asked) == (0, "never_seen")
