import os
import subprocess
import time
import traceback

import pytest

import kvkeep
from benchmarks import servers
from benchmarks.servers import Process, wait_for
from kvkeep.testing import RemoteContract
from kvkeep.testing.contract import saved
from tests.engine import Engine, prompt
from tests.tiers.remote.machines import link_of, warnings

SECRET = "hunter2"
only = pytest.mark.parametrize


class TestContract(RemoteContract):
    pass


def refused(url, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        kvkeep.Store(remote=f"{url}{'&' if '?' in url else '?'}timeout=20s")  # or slow is down
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def shares(open_, **settings):
    saved(open_(**settings), prompt(1, 99))
    return Engine(open_(**settings)).load(prompt(1, 99)) == 99


@only("server", ["valkey"], indirect=True)
def test_passwords(open_):
    with servers.valkey("--requirepass", f"{SECRET}/@") as server:
        refused(server.url, "check the user and password")
        refused(server.url.replace("//", f"//:{SECRET}@"), "check the user and password")
        right = server.url.replace("//", f"//:{SECRET}%2F%40@")
        refused(f"{right}/99", "DB index")
        assert shares(open_, remote=f"{right}/3?timeout=20s")


@only("server", ["valkey"], indirect=True)
def test_tls(open_, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [servers.BIN / "openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = ("--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no")
    with servers.valkey(*files, tls=True) as server:
        refused(server.url, "certificate verify failed")
        assert shares(open_, remote=f"{server.url}?ssl_ca_certs={certificate}&timeout=20s")


@only("server", ["valkey"], indirect=True)
def test_everything_expires_unless_it_is_used(open_, server):
    def lives():
        keys = servers.cli(*server.ports, "keys", "*").split()
        return {int(servers.cli(*server.ports, "ttl", key)) // 3600 for key in keys}

    saved(open_(remote=server.with_options("expire=90m&timeout=20s")), prompt(1, 99))
    assert lives() == {1}
    saved(open_(remote=server.with_options("expire=150m&timeout=20s")), prompt(1, 99))
    assert lives() == {2}


@only("server", ["valkey"], indirect=True)
@only("policy", ["volatile-lru", "noeviction"])
def test_a_full_server_gives_shorter_hits(open_, policy):
    # The server evicts the oldest of a sample of its keys, and counts their ages in whole seconds.
    limits = ("--maxmemory", "48mb", "--maxmemory-policy", policy, "--maxmemory-samples", 64)
    with servers.valkey(*limits) as server:
        url = server.with_options("timeout=20s")
        writer = open_(remote=url)
        for seed in range(24):
            if seed in (1, 23):
                time.sleep(1.5)
            Engine(writer).save(prompt(seed, 200))
            writer.flush()
        hits = [Engine(open_(remote=url, disk=0)).load(prompt(seed, 200)) for seed in (0, 23)]
        assert hits == ([0, 200] if policy == "volatile-lru" else [200, 0])
        assert link_of(writer).up


@only("server", ["cluster"], indirect=True)
def test_a_cluster_is_spread_over_and_followed_when_slots_move(open_, server):
    store = open_()
    for seed in range(20):
        saved(store, prompt(seed, 9))
    assert all(int(servers.cli(port, "dbsize")) for port in server.ports)
    server.flush()
    second = servers.cli(server.ports[1], "cluster", "myid").strip()
    moved = "".join(f"cluster setslot {slot} node {second}\n" for slot in range(3000))
    for port in [server.ports[1], server.ports[0], server.ports[2]]:
        servers.cli(port, commands=moved)
    tokens, engine = prompt(99, 200), Engine(store)
    wait_for(lambda: engine.save(tokens) and not store.flush())
    assert Engine(open_()).load(tokens) == 200


@only("server", ["s3"], indirect=True)
def test_a_wrong_bucket_secret_or_option(server, monkeypatch):
    refused(server.url.replace(servers.BUCKET, "no-such-bucket"), "NoSuchBucket")
    refused(server.with_options(f"colour={SECRET}"), "colour")
    refused(server.url.replace("http://", ""), "endpoint must begin with")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    refused(server.url, "credentials.*403")


@only("server", ["s3"], indirect=True)
def test_an_aws_profile(open_, server, tmp_path, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    lines = [f"{name.lower()} = {os.environ[name]}" for name in names]
    lines += [f"endpoint_url = {server.url.partition('=')[2]}", "region = us-east-1"]
    (tmp_path / "aws").write_text("\n".join(["[profile cache]", *lines]))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "cache")
    assert shares(open_, remote=f"s3://{servers.BUCKET}/under/a/prefix?timeout=20s")


@only("server", ["s3"], indirect=True)
def test_a_bucket_is_kept_within_its_budget(open_, server):
    store = open_(remote=server.with_options("budget=2MiB&timeout=20s"))
    for seed in range(12):
        saved(store, prompt(seed, 20))
    pages = link_of(store).backend.scan("kvkeep-v1")
    assert 1 << 20 < sum(item.size for page in pages for item in page) <= 2 << 20


def test_a_forked_child_goes_on_and_leaves_its_parent_unharmed(open_, url):
    saved(open_(), prompt(1, 9))
    engine = Engine(open_())
    if not (child := os.fork()):
        status = 1
        try:
            status = engine.lookup(prompt(1, 9))
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if "s3:" in url else 9)
    assert Engine(open_()).load(prompt(1, 9)) == 9


def test_service_goes_on_while_the_server_is_stopped_killed_and_flushed(open_, server, caplog):
    store = open_(remote=server.with_options("timeout=3s"))
    engine, seeds = Engine(store), iter(range(100))

    def serves_alone():
        tokens = prompt(next(seeds), 20)
        assert engine.load(tokens) == 0
        assert engine.save(tokens[:40]) == engine.load(tokens) == 10
        assert store.flush() == 1

    def shares_again():
        wait_for(lambda: link_of(store).up)
        tokens = prompt(next(seeds), 20)
        saved(store, tokens[:40])
        saved(open_(), tokens)
        assert engine.load(tokens) == 20

    for harm, heal in ((Process.pause, Process.resume), (Process.kill, Process.start)):
        server.each(harm)
        try:
            serves_alone()
        finally:
            server.each(heal)
            server.wait()
        shares_again()
    server.flush()
    saved(store, prompt(1, 10))  # from the local tiers
    assert Engine(open_()).load(prompt(1, 20)) == 10
    assert len(warnings(caplog)) == 1
