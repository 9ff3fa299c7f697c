"""A real SGLang server on CPU, and tiny models for it to serve."""

import json
import os
import random
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from typing import NamedTuple

from benchmarks import envs
from tests.tiny import tiny_model

VOCABULARY, PAGE = 512, 16
RESTORABLE = 30 * PAGE
"""Of each prompt's tokens. SGLang fetches no fewer than 256, and always computes the last."""

_KEY = "test-admin-key"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def save_model(folder, seed, architecture="llama", **settings):
    shape = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    tiny_model(architecture, seed, **shape, **settings).save_pretrained(folder)
    return folder


def prompt(name):
    return random.Random(name).choices(range(3, VOCABULARY), k=RESTORABLE + 5)


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    from_storage: int

    def agrees_with(self, other):
        gaps = (abs(a - b) for a, b in zip(self.logprobs, other.logprobs, strict=True))
        return self.tokens == other.tokens and max(gaps) < 1e-3


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, body=None, method="POST"):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with _HTTP.open(request, timeout=120) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            raise ConnectionError(f"{path}: {error.code} {error.read().decode()}") from None

    def ask(self, tokens, **options):
        """Answers with SGLang's own tiers empty, and returns once its writes are handed over."""
        self.flush()
        answer = self.generate(tokens, **options)
        self.flush()
        return answer

    def generate(self, tokens, **options):
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        reply = json.loads(self.call("/generate", body | options))
        about = reply["meta_info"]
        logprobs = [logprob for logprob, *_ in about["output_token_logprobs"]]
        hits = about.get("cached_tokens_details") or {}
        return Answer(reply["output_ids"], logprobs, hits.get("storage", 0))

    def flush(self):
        self.call("/flush_cache?timeout=60")

    def attach(self, extra_config, **policies):
        backend = {
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config_json": json.dumps(extra_config),
        }
        self.call("/hicache/storage-backend", backend | policies, "PUT")

    def detach(self):
        self.flush()
        self.call("/hicache/storage-backend", method="DELETE")


@contextmanager
def serving(model, store, *flags, through_kvkeep=True):
    """`store` is named as a user of the `file` back end would name it."""
    python, port = envs.python("sglang"), envs.free_port()
    command = [
        *([python.with_name("kvkeep"), "run"] if through_kvkeep else []),
        *(python, "-m", "envs.sglang_cpu.serve", "--model-path", model, "--port", port),
        *("--served-model-name", "tiny", "--dtype", "float32", "--page-size", PAGE),
        *([] if (model / "tokenizer.json").exists() else ["--skip-tokenizer-init"]),
        *("--skip-server-warmup", "--sleep-on-idle", "--enable-metrics"),
        *("--hicache-ratio", 2, "--hicache-storage-prefetch-policy", "wait_complete"),
        *("--admin-api-key", _KEY, *flags),
    ]
    # SGLang leaves its sockets in TMPDIR.
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        variables = envs.variables(
            "sglang",
            TMPDIR=scratch,
            HF_HUB_OFFLINE="1",
            KVKEEP_CONFIG=os.devnull,
            KVKEEP_WAIT="1",
            SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(store),
        )
        process = subprocess.Popen(
            list(map(str, command)), env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            yield _once_ready(Server(port), process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log.seek(0)
            print(log.read())  # shown if the test fails


def _once_ready(server, process):
    deadline = time.monotonic() + 600  # the first start compiles an extension
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            server.call("/model_info", method="GET")
            return server
        time.sleep(0.2)
    raise RuntimeError("SGLang did not start")
