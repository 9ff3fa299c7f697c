import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import kvkeep
from benchmarks.envs import free_port
from tests.tiers.remote.machines import warnings

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:6379", "write a URL such as"),
        (f"http://:{SECRET}@127.0.0.1", "must begin with one of az, file, gs, redis"),
        (f"redis://:{SECRET}@", "write it as redis://"),
        (f"redis://:{SECRET}@127.0.0.1/first", "write it as redis://"),
        (f"redis://:{SECRET}@127.0.0.1:port", "percent-encode"),
        (f"redis://:{SECRET}/x@127.0.0.1", "percent-encode"),
        (f"redis://:1/{SECRET}@127.0.0.1", "percent-encode"),
        (f"redis://:1?{SECRET}@127.0.0.1", "percent-encode"),
        (f"redis://:1#{SECRET}@127.0.0.1", "percent-encode"),
        (f"redis://127.0.0.1?password={SECRET}", "password is not an option"),
        (f"redis://:{SECRET}\udcff@127.0.0.1:1", "must be UTF-8"),
        ("s3://b?endpoint=http://127.0.0.1:1&skip_signature=1&config=x", "config is not an option"),
        ("redis://127.0.0.1?timeout=soon", "timeout: 'soon' is not a usable time"),
        ("redis://127.0.0.1?timeout=99999999999999", "timeout: .* up to '1h'"),
        ("redis://127.0.0.1?expire=1000y", "expire: .* up to '100y'"),
        ("file:///folder%00", "NUL"),
        ("file:///no/such/mount?budget=20", "budget: '20' is not a usable size"),
        ("redis://127.0.0.1?expire=0", "expire must be above zero"),
        (f"s3://id:{SECRET}@bucket", "give credentials in the usual"),
        ("s3://bucket?budget=much", "budget: 'much' is not a usable size"),
        ("file://relative/folder", "three slashes"),
        ("file:///no/such/mount", "cannot create the folder"),
    ],
)
def test_a_wrong_url_is_an_error_without_the_secret(url, cause):
    with pytest.raises(ValueError, match=f"^remote: .*{cause}") as raised:
        kvkeep.Store(remote=url)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("client", "module", "setting", "extra"),
    [
        ("redis", "remote.valkey", {"remote": "redis://127.0.0.1"}, "redis"),
        ("obstore", "remote.bucket", {"remote": "s3://bucket"}, "s3"),
        ("cryptography.exceptions", "format.encryption", {"key": "k" * 32}, "encryption"),
    ],
)
def test_a_missing_client_gives_the_install_command(monkeypatch, client, module, setting, extra):
    monkeypatch.setitem(sys.modules, client, None)
    monkeypatch.delitem(sys.modules, f"kvkeep.tiers.{module}", raising=False)
    with pytest.raises(ValueError, match=rf"pip install 'kvkeep\[{extra}\]'"):
        kvkeep.Store(**setting)


def test_a_server_that_is_not_up_yet_is_one_warning(open_, caplog):
    port = free_port()
    store = open_(remote=f"redis://:{SECRET}@127.0.0.1:{port}", key=SECRET * 5)
    [warning] = warnings(caplog)
    assert f"redis://127.0.0.1:{port}" in warning
    assert SECRET not in f"{warning} {store.settings} {store._runtime()}"


def test_a_bucket_in_another_region_is_an_error():
    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(301)

    with HTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        options = f"endpoint=http://127.0.0.1:{server.server_port}&skip_signature=1&timeout=60s"
        with pytest.raises(ValueError, match=r"another region: add \?region="):
            kvkeep.Store(remote=f"s3://bucket?{options}")
