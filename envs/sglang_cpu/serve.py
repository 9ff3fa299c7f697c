"""SGLang's HTTP server on CPU and on loopback: `python -m envs.sglang_cpu.serve FLAGS`.

Every flag goes to SGLang, and overrides the default of the same name below.
"""

import os
import sys
import tempfile

from sglang.launch_server import run_server
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import kill_process_tree

DEFAULTS = [
    *("--host", "127.0.0.1", "--device", "cpu", "--disable-overlap-schedule"),
    *("--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--max-total-tokens", "8192", "--page-size", "16"),
    *("--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct"),
    *("--nccl-port", "22999"),  # never bound, but naming one skips a probe of all interfaces
]


def main():
    load_plugins()
    args = prepare_server_args(DEFAULTS + sys.argv[1:])
    with tempfile.TemporaryDirectory(prefix="sglang-rendezvous-") as folder:
        # torch's TCP rendezvous listens on every interface, whatever --host says.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        try:
            run_server(args)
        finally:
            kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
