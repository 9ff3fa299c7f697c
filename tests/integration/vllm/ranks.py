"""vLLM workers for the tests."""

import os

from vllm.v1.worker.cpu_worker import CPUWorker


class Apart(CPUWorker):
    """Later ranks keep their KV apart, as if they ran on other machines."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.rank:
            os.environ["KVKEEP_DIR"] += f"-{self.rank}"


class Warm(CPUWorker):
    def _should_warm_up_model(self):
        return True  # the CPU build skips this in eager mode, but a later stage cannot run without
