"""`warm`, and `pin` after it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from kvkeep.cli import main
from tests.engines.transformers.models import byte_tokenizer, tiny


@pytest.fixture
def model(tmp_path):
    tiny(max_position_embeddings=300).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def manual(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/.hidden").write_bytes(b"\xff")
    (tmp_path / "docs/manual.txt").write_bytes(b"\xef\xbb\xbf" + b"A line of text.\r\n" * 8)
    return tmp_path / "docs/manual.txt"


def test_a_warmed_file_hits_on_its_first_question(cli, model, manual, folder, monkeypatch):
    (warmed,) = cli("warm", "--model", model, manual.parent, "--pin", "--json")
    assert warmed["stored_tokens"] == warmed["pinned_tokens"] == 128
    monkeypatch.setenv("KVKEEP_DIR", str(folder))
    monkeypatch.setenv("KVKEEP_TTL", "0.001")  # which only a pin survives
    argv = ["--model", model, "--prompt-file", manual, "Why?", "--max-new-tokens", 1, "--json"]
    answer = CliRunner().invoke(main, ["generate", *map(str, argv)])
    assert json.loads(answer.stdout)["cached_tokens"] == 128


def test_pins_are_listed_and_removed(cli, model, manual):
    cli("warm", "--model", model, manual)
    assert "pinned 128 tokens, of which 128" in cli("pin", "--model", model, manual)
    assert [(pin["tokens"], pin["label"]) for pin in cli("pin", "--json")] == [(128, str(manual))]
    assert "not pinned" in cli("pin", "--remove", "other", status=1)
    assert "Removed 1 pin" in cli("pin", "--remove", manual)
    assert "Nothing is pinned" in cli("pin")
    assert "0.0% of the" in cli("stats")


def test_a_file_past_the_context_is_named(cli, model, manual):
    manual.write_text("x" * 400)
    assert "manual.txt: it has 403 tokens" in cli("warm", "--model", model, manual, status=1)


def test_a_server_computes_its_own_kv(cli, manual):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, body["messages"][0]["role"], body["max_tokens"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"usage": {"prompt_tokens": 40}}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        assert "40 tokens" in cli("warm", "--model", "m", "--url", url, "--as", "system", manual)
    assert asked == [("/v1/chat/completions", "system", 1)]
