"""kvkeep, its peers and the hardware's limits, measured side by side: `python -m benchmarks`.

A module here that defines `run() -> list[Cell]` is a benchmark, and needs no registration. The
first line of its docstring is its heading on the performance page, and the rest is its method.
"""
