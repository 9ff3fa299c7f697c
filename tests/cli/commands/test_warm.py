import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from kvkeep.cli import main


def test_a_warmed_file_hits_on_its_first_question(cli, model, manual, folder, monkeypatch):
    (warmed,) = cli("warm", "--model", model, manual.parent, "--pin", "--json")
    assert warmed["stored_tokens"] == warmed["pinned_tokens"] == 128
    monkeypatch.setenv("KVKEEP_DIR", str(folder))
    monkeypatch.setenv("KVKEEP_TTL", "1ms")  # which only a pin survives
    argv = ["--model", model, "--prompt-file", manual, "Why?", "--max-new-tokens", 1, "--json"]
    answer = CliRunner().invoke(main, ["generate", *map(str, argv)])
    assert json.loads(answer.stdout)["cached_tokens"] == 128


def test_files_that_fail_are_named_leave_no_pin_and_stop_no_other(cli, model, manual):
    manual.with_name("long.txt").write_text("x" * 400)
    manual.with_name("brief.txt").write_text("x")
    manual.with_name("logo.png").write_bytes(b"\x89PNG")
    output = cli("warm", "--model", model, manual.parent, "--pin", status=1)
    assert "long.txt: it has 403 tokens" in output
    assert "brief.txt: a pin needs a whole block" in output
    assert "logo.png' is not UTF-8" in output
    assert "128 stored, 128 pinned" in output
    assert [pin["label"] for pin in cli("pin", "--json")] == [str(manual)]
    manual.write_text("")
    assert "manual.txt' is empty" in cli("warm", "--model", model, manual, status=1)


def test_a_file_is_pinned_before_the_write_limit_can_refuse_it(cli, model, manual, monkeypatch):
    monkeypatch.setenv("KVKEEP_WRITE_LIMIT", "4KiB")
    cli("warm", "--model", model, manual, "--pin")
    assert cli("pin", "--model", model, manual, "--json")[0]["stored_tokens"] == 128


@pytest.mark.parametrize("setting", [("KVKEEP_DISK", "0"), ("KVKEEP_WRITE_LIMIT", "4KiB")])
def test_memory_counts_only_if_another_process_keeps_it(
    cli, model, manual, open_store, monkeypatch, setting
):
    monkeypatch.setenv(*setting)
    assert "130 tokens, 0 stored" in cli("warm", "--model", model, manual)
    open_store(disk=0)
    assert "130 tokens, 128 stored" in cli("warm", "--model", model, manual)


def test_a_server_computes_its_own_kv_under_its_own_name_for_the_model(cli, manual):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "alias", "root": "m"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, body.pop("messages")[0]["role"], body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"usage": {"prompt_tokens": 40}}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        argv = ["--url", f"http://127.0.0.1:{server.server_port}/v1/", "--as", "system", manual]
        assert "40 tokens" in cli("warm", "--model", "m", "--salt", "s", *argv)
        assert "no model 'n', but 'alias'" in cli("warm", "--model", "n", *argv, status=1)
        server.shutdown()
    body = {"model": "alias", "max_tokens": 1, "cache_salt": "s"}
    assert asked == [("/v1/chat/completions", "system", body)]
