"""Users who take turns in vLLM, with more history between them than its own cache holds."""

import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import vllm_contenders as vllm
from benchmarks.report import Cell, progress

_USERS, _TURNS, _ANSWER = 4, 4, 16
_OPENING, _QUESTION = (450, 700), (20, 100)  # tokens, from and to
_ROOM = {vllm.ALONE: 8192, vllm.KVKEEP: 1280, vllm.LMCACHE: 1280}  # the floor has room for all


def run() -> list[Cell]:
    histories, samples = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, vllm.serving(Path(folder), _ROOM) as servers:
        for turn in range(_TURNS):
            for name, server in servers.items():
                vllm.settle()
                for user in range(_USERS):
                    size = random.Random(f"{user}/{turn}").randint(*_QUESTION if turn else _OPENING)
                    history = histories[name, user]
                    history += vllm.prompt((user, turn), size)
                    reply = vllm.ask(server, history, _ANSWER)
                    progress(f"{name}, {len(history)} tokens: {reply[:2]}")
                    history += reply.tokens
                    if turn:  # no cache can help with an opening
                        samples[name].append(reply.first_token_ms)
    floor, ours, theirs = (statistics.mean(samples[name]) for name in vllm.ALL)
    return [
        Cell(
            "Mean first token of later turns in a chat",
            "ms",
            ours,
            {vllm.LMCACHE: theirs},
            {"vLLM with room for all": floor},
            "≤ half of LMCache's, or within 10% of the floor",
            ours <= max(theirs / 2, floor * 1.1),
        )
    ]
