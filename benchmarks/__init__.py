"""kvkeep, its peers and the hardware's limits, measured side by side: `python -m benchmarks`.

A module here that defines `run() -> list[Row]` is a benchmark, and needs no registration.
"""
