"""SGLang without a GPU, for the tests and benchmarks that run in `.envs/sglang`.

Importing this package, before anything from `sglang`, replaces what needs a GPU or a compiled
kernel. The scheduler, the radix cache, the controller and the storage interface are untouched.
"""

from envs.sglang_cpu import shim

shim.install()
