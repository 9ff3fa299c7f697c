"""Real servers with two ranks."""

from tests.integration.vllm import models
from tests.integration.vllm.models import prompt
from tests.integration.vllm.serving import ask, ask_after_reset, own_warm_answer, serve

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_tensor_parallel_ranks_with_separate_folders(llama, tmp_path):
    options = ("--tensor-parallel-size", 2, "--worker-cls", "tests.integration.vllm.ranks.Apart")
    variables = ONE_THREAD | {"KVKEEP_MEMORY": "0"}
    with serve(llama, tmp_path / "store", tmp_path / "log", *options, **variables) as server:

        def ask_once_written():
            server.post("/collective_rpc", method="flush_store")
            return ask_after_reset(server, prompt(0))

        warm = own_warm_answer(server, prompt(0))
        assert ask_once_written() == warm

        far = list((tmp_path / "store-1").rglob("*.kv"))
        assert len(far) == len(list((tmp_path / "store").rglob("*.kv"))) > 0
        for path in far:
            models.spoil(path)
        assert ask_after_reset(server, prompt(0)).agrees_with(warm)
        assert "Recovered from KV load failure" in server.log.read_text()
        assert ask_once_written() == warm


def test_pipeline_stages(llama, tmp_path):
    options = ("--pipeline-parallel-size", 2, "--worker-cls", "tests.integration.vllm.ranks.Stage")
    with serve(llama, tmp_path / "store", tmp_path / "log", *options, **ONE_THREAD) as server:
        warm = own_warm_answer(server, prompt(0))
        assert ask_after_reset(server, prompt(0)) == warm


def test_data_parallel_replicas_share_memory(llama, tmp_path):
    options = ("--data-parallel-size", 2, "--data-parallel-address", "127.0.0.1")
    variables = ONE_THREAD | {"KVKEEP_DISK": "0"}
    with serve(llama, tmp_path / "store", tmp_path / "log", *options, **variables) as server:
        warm = own_warm_answer(server, prompt(0), rank=0)
        assert ask(server, prompt(0), rank=1) == warm
