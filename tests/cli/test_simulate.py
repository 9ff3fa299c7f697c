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
