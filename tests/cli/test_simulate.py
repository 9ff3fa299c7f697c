import gzip
import json

import pytest
from click.testing import CliRunner

from kvkeep.cli import main
from tests.engines.transformers.models import byte_tokenizer, tiny

# With room for three blocks, LRU restores 0, 2, 0 and 1 of them; the last block is not whole.
IDS = [[1, 2, 3], [1, 2, 4], [5, 6, 7], [1, 2, 8]]
LINES = [json.dumps({"input_length": 1100, "hash_ids": ids}) for ids in IDS]


@pytest.fixture
def simulate(tmp_path):
    def run(text, *arguments, status=0):
        log = tmp_path / "<b>log.jsonl"
        log.write_bytes(text if isinstance(text, bytes) else text.encode())
        argv = ["simulate", str(log), *map(str, arguments)]
        result = CliRunner().invoke(main, argv, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in argv else result.output

    return run


@pytest.mark.parametrize(("policy", "blocks"), [("lru", 3), ("default", 3), ("optimum", 4)])
@pytest.mark.parametrize("text", ["\n".join(LINES), "\ufeff" + "\r\n \r\n".join(LINES) + "\r\n"])
def test_the_hit_rate_is_leading_stored_tokens_over_all(simulate, text, policy, blocks):
    result = simulate(text, "--capacity-tokens", 1600, "--policy", policy, "--json")
    assert result["hit_rate"] == blocks * 512 / 4400


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not one JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"hash_ids": [1]}', "input_length"),
        (b'{"hash_ids": [[1]], "input_length": 5}', "hash_ids"),
        (b'{"hash_ids": [1, 2, 3], "input_length": 48}', "--block-tokens"),
        (b'{"note": "\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_line_is_named(simulate, line, cause):
    output = simulate(LINES[0].encode() + b"\n\n" + line, status=1)
    assert "line 3" in output
    assert cause in output


def test_a_sweep_says_what_to_buy_on_a_page_that_needs_nothing_else(simulate, tmp_path):
    output = simulate("\n".join(LINES), "--token-bytes", 2048, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for text in (output, page):
        assert "Disk: 4 MiB restores 46.5%" in text
    assert page.count("<polyline") == 3
    assert not any(word in page for word in ("<b>log", "http", "<script"))


@pytest.mark.parametrize("save", [gzip.compress, lambda data: data.decode().encode("utf-16")])
def test_gzip_and_utf_16_read_as_plain_text(simulate, save):
    text = "\r\n".join(LINES).encode()
    assert simulate(save(text), "--json") == simulate(text, "--json")
    assert "cannot read" in simulate(save(text)[:-9], status=1)


def test_the_page_never_replaces_the_log(simulate, tmp_path):
    (link := tmp_path / "page.html").symlink_to("<b>log.jsonl")
    assert "is the log itself" in simulate(LINES[0], "--html", link, status=1)
    assert link.read_text() == LINES[0]
    assert "Tokens" not in simulate(LINES[0], "--html", tmp_path / "no/page.html", status=1)


def test_token_ids_need_no_tokenizer_and_models_share_nothing(simulate):
    log = "\n".join(json.dumps({"model": name, "prompt": [*range(32)]}) for name in "abca")
    assert simulate(log, "--capacity-tokens", 1000, "--json")["hit_rate"] == 1 / 4


@pytest.mark.parametrize(
    "stamps",
    [
        (0, 3_600_000),
        (1.7e9, 1.7e9 + 3600),
        (1_700_000_000_000, 1_700_003_600_000),
        ("2025-01-01T10:00:00Z", "2025-01-01T12:00:00+01:00"),
    ],
)
def test_the_advice_says_how_long_the_log_is_and_what_it_would_write(simulate, stamps):
    log = "\n".join(json.dumps({"timestamp": t, "body": {"prompt": [1] * 16}}) for t in stamps)
    output = " ".join(simulate(log, "--token-bytes", 1024).split())
    assert "covers 1 hour" in output
    assert "384 KiB a day. That is 24.0 times the disk" in output


def test_templates_get_what_a_server_would_give_them(simulate, tmp_path):
    tiny().config.save_pretrained(tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{{ head }}{% for _, value in messages[0].tool_calls[0].function.arguments | items %}"
        "{{ value }}{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": "xyz"}'}}]}
    chat = {"messages": [message], "chat_template_kwargs": {"head": "ab"}}
    log = "\n".join(map(json.dumps, [chat, {"prompt": ["cut\ud83d"]}]))
    assert simulate(log, "--model", tmp_path / "model", "--json")["prompt_tokens"] == 5 + 4


def test_chat_requests_go_through_the_models_template(simulate, tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    text = "文書" + "text" * 12  # the tokenizer passes over the first two
    contents = [text + "a", [{"type": "text", "text": text + "b"}]]
    requests = [{"messages": [{"role": "user", "content": content}]} for content in contents]
    log = "\n".join(json.dumps(r, ensure_ascii=False) for r in [requests[0], {"body": requests[1]}])
    assert "--model" in simulate(log, status=1)
    result = simulate(log, "--model", tmp_path / "model", "--json")
    assert result["hit_rates"]["default"][-1] == 48 / 102
    numbers = sum(2 * layer.self_attn.k_proj.out_features for layer in model.model.layers)
    assert result["token_bytes"] == 2 * numbers
