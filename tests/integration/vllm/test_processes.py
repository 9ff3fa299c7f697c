"""KV that outlives a process, or is shared by two."""

import json
import shutil

from benchmarks.vllm_server import Server
from kvkeep.engines.vllm import launch
from tests.integration.vllm import models
from tests.integration.vllm.models import prompt
from tests.integration.vllm.serving import ask, ask_after_reset, client, own_warm_answer, serve

CONNECTOR = json.loads(launch.command([])[1])


def test_a_real_model_hits_after_a_restart(tmp_path):
    def start():
        command = "kvkeep run vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32"
        options = "--max-model-len 1024 --kv-cache-memory-bytes 128M"
        return Server(f"{command} {options}".split(), tmp_path / "log", KVKEEP_MEMORY="256MiB")

    def chat(server):
        filler = " ".join(f"Box {number} is empty." for number in range(40))
        text = f"The secret word is giraffe. {filler} What is the secret word?"
        reply = client(server).chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": text}],
            max_tokens=12,
            temperature=0,
            logprobs=True,
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0]

    with start() as server:
        assert chat(server)[0] == 0
        cached, warm = chat(server)
        assert cached == 256
        assert "giraffe" in warm.message.content.lower()
        last = ask(server, prompt("last", 300), 1)  # SIGTERM follows at once
    assert server.process.returncode == 0
    with start() as server:
        assert chat(server) == (cached, warm)
        again = ask(server, prompt("last", 300), 1)
        assert again.cached == 256
        assert again.agrees_with(last)


def test_replicas_share_memory_and_one_can_prefill_for_the_other(llama, tmp_path):
    def start(role):
        extra = {"dir": str(tmp_path / "shared"), "memory": "64MiB", "disk": 0}
        config = json.dumps(CONNECTOR | {"kv_role": role, "kv_connector_extra_config": extra})
        options = ("--kv-transfer-config", config, "--shutdown-timeout", 30)
        return serve(llama, tmp_path / "unused", tmp_path / f"{role}.log", *options, launcher=())

    prefiller, decoder = start("kv_producer"), start("kv_both")
    with prefiller, decoder:
        warm = own_warm_answer(decoder, prompt("replica"))
        assert ask(prefiller, prompt("replica")) == warm
        for number in range(5):
            assert ask(prefiller, prompt(number, 1000), 1).cached == 0
            decoded = ask(decoder, prompt(number, 1000))
            assert decoded.cached == 896
            assert decoded == ask(prefiller, prompt(number, 1000))
    assert not list(tmp_path.rglob("*.kv"))
    assert not (tmp_path / "unused").exists()


def test_no_hit_across_weights(llama, tmp_path):
    model, tokens = shutil.copytree(llama, tmp_path / "model"), prompt("weights")
    other = models.llama(tmp_path / "other", seed=1)

    def reload(server, path):
        server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(path)})
        assert server.reset()

    with serve(model, tmp_path / "store", tmp_path / "log") as server:
        old = own_warm_answer(server, tokens)
        assert server.reset("reset_external=true")
        assert ask(server, tokens) == old
        reload(server, other)
        new = own_warm_answer(server, tokens)
        assert not new.agrees_with(old)
        assert ask_after_reset(server, tokens) == new
        assert server.reset("reset_external=true")
        reload(server, model)
        assert ask(server, tokens) == old

    shutil.copy(other / "model.safetensors", model)
    with serve(model, tmp_path / "store", tmp_path / "log") as server:
        assert own_warm_answer(server, tokens) == new
