"""vLLM workers for the tests."""

import os

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.cpu_worker import CPUWorker


class Apart(CPUWorker):
    """Later ranks keep their KV apart, as if they ran on other machines."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.rank:
            os.environ["KVKEEP_DIR"] += f"-{self.rank}"

    def flush_store(self):
        return get_kv_transfer_group()._store.flush()


class Stage(CPUWorker):
    """In eager mode, the CPU build skips the warm-up that gives a later stage its input buffers."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, self.model_config.dtype, runner.device
        )
