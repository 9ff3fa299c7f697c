"""A vLLM worker whose later ranks keep their KV apart, as if they ran on other machines."""

import os

from vllm.v1.worker.cpu_worker import CPUWorker


class Apart(CPUWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.rank:
            os.environ["KVKEEP_DIR"] += f"-{self.rank}"
