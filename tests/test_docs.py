"""The manual against the product: examples run, commands parse, and links lead somewhere."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt

import kvkeep
from benchmarks.page import benchmarks
from kvkeep.cli import main
from kvkeep.settings import Settings
from tests.engines.transformers.models import byte_tokenizer, tiny

ROOT = Path(__file__).parent.parent
COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}
TARGETS = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
BENCHMARKS = set(benchmarks())
VARIABLES = {
    f"KVKEEP_{name.upper()}"
    for name in [*(field.name for field in dataclasses.fields(Settings)), "config", "api_key"]
}


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt("js-default").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def blocks(self, language):
        return [t.content for t in self._tokens if t.type == "fence" and t.info == language]

    def spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    def links(self):
        targets = (token.attrGet("href") or token.attrGet("src") for token in self._inline)
        return [target for target in targets if target and "://" not in target]

    def anchors(self):
        """As GitHub makes them."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        headings = (text.content for tag, text in pairs if tag.type == "heading_open")
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    def commands(self):
        """The words of each command in a shell block."""
        for block in self.blocks("sh"):
            for command in re.findall(r"(?:'[^']*'|#.*|\\\n|.)+", block):
                yield shlex.split(command.replace("\\\n", ""), comments=True)


PAGES = {
    str(path.relative_to(ROOT)): Page(path)
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
METRICS = set(PAGES["docs/metrics.md"].spans())
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=list(PAGES))


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("LICENSE", "rules.txt", "requests.jsonl"):
        Path(name).write_text("A line of a long document.\n" * 4)
    Path("manuals").mkdir()
    return tmp_path


def printed_by_run(*command):
    result = CliRunner().invoke(main, ["run", "--print", *command])
    assert result.exit_code == 0, result.output
    return shlex.split(result.stdout)


def as_data(words):
    return [json.loads(word) if word.startswith("{") else word for word in words]


@pytest.mark.parametrize(
    "name",  # testing/test_extending.py builds and installs that page's examples
    [name for name, page in PAGES.items() if page.blocks("python") and "extending" not in name],
)
def test_python_examples_run(name, users_folder, open_store):
    model = tiny()
    model.save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    with kvkeep.attach(model, open_store()) as cache:
        names = {"kvkeep": kvkeep, "model": model, "cache": cache, "tokens": list(range(64))}
        for example in PAGES[name].blocks("python"):
            exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"), names)


@each_page
def test_shell_examples_parse(page, users_folder):
    for words in page.commands():
        given = dict(word.split("=", 1) for word in words if re.match(r"KVKEEP_\w+=[^$]", word))
        Settings.resolve(**{name[len("KVKEEP_") :].lower(): text for name, text in given.items()})
        match [word for word in words if not word.startswith("KVKEEP_")]:
            case ["kvkeep", "run", *command]:
                printed_by_run(*command)
            case ["kvkeep", name, *arguments]:
                COMMANDS[name].make_context(name, arguments).close()


@each_page
def test_what_a_page_names_exists(page):
    for words in [*page.commands(), *map(str.split, page.spans())]:
        match words:
            case ["kvkeep", "--version" | "--help" | "run", *_]:
                pass
            case ["kvkeep", name, *arguments]:
                options = {option for param in COMMANDS[name].params for option in param.opts}
                assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= options
            case ["make", target, *_]:
                assert target in TARGETS
    assert set(re.findall(r"make\s+bench\s+ONLY=([a-z]\w+)", page.text)) <= BENCHMARKS
    assert set(re.findall(r"\bKVKEEP_[A-Z_]+", page.text)) <= VARIABLES
    assert set(re.findall(r"\bkvkeep_\w+_total", page.text)) <= METRICS


@each_page
def test_links_lead_somewhere(page):
    for link in page.links():
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors(), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(PAGES["README.md"].links()) == {"README.md"}


def test_every_command_and_option_is_described():
    manual = "".join(page.text for page in PAGES.values())
    for name, command in COMMANDS.items():
        assert re.search(rf"^\| \[?`{name}`", PAGES["docs/commands.md"].text, re.M)
        options = (param.opts[0] for param in command.params if isinstance(param, click.Option))
        assert [option for option in options if option not in manual] == []


def test_the_table_of_settings_is_complete():
    rows = re.findall(r"^\| (?:`(\w+)` )?\| `(KVKEEP_\w+)` ", PAGES["docs/settings.md"].text, re.M)
    assert {variable for _, variable in rows} == VARIABLES
    assert [name for name, _ in rows if name] == [f.name for f in dataclasses.fields(Settings)]


def test_the_settings_file_is_read(tmp_path, monkeypatch):
    [example] = PAGES["docs/settings.md"].blocks("toml")
    (file := tmp_path / "config.toml").write_text(example)
    monkeypatch.setenv("KVKEEP_CONFIG", str(file))
    assert Settings.resolve().disk == 2 * 10**12


def test_the_manifest_starts_an_engine_with_room_for_its_memory_tier():
    [manifest] = map(yaml.safe_load, PAGES["docs/operating.md"].blocks("yaml"))
    pod = manifest["spec"]["template"]["spec"]
    [container] = pod["containers"]
    given = {v["name"].removeprefix("KVKEEP_").lower(): v["value"] for v in container["env"]}
    shared = Settings.resolve(memory=pod["volumes"][1]["emptyDir"]["sizeLimit"] + "B").memory
    assert shared >= 2 * Settings.resolve(**given).memory
    assert "--kv-transfer-config" in printed_by_run(*container["command"][2:])


@pytest.mark.parametrize(
    ("name", "start", "launch"),
    [
        ("docs/vllm.md", "vllm", "vllm serve MODEL"),
        ("docs/sglang.md", "--enable-hierarchical-cache", "sglang serve MODEL"),
    ],
)
def test_the_options_written_out_are_those_that_run_adds(name, start, launch):
    [written] = [words for words in PAGES[name].commands() if words[0] == start]
    added = as_data(printed_by_run(*launch.split()))[3:]
    assert [word for word in added if word not in as_data(written)] == []
