import itertools

import numpy as np
import pytest

from benchmarks import traffic
from kvkeep.policy.forecast import Forecast
from kvkeep.policy.history import observe
from kvkeep.policy.kinds import ADDED, CONTINUED, SHARED, role_of
from kvkeep.policy.visit import Visit
from kvkeep.simulator.replay import Notes, Trace, hit_rates


def gain(kind, requests, blocks):
    trace = traffic.trace(kind, requests, seed=1)
    ours, lru = (hit_rates(trace, p, [blocks * trace.block_tokens])[0] for p in ("default", "lru"))
    return ours, lru


def request(history, *steps):
    visit = Visit(16, 1)
    for keys in steps:
        use = observe(history, visit, list(keys))
    return use


@pytest.mark.parametrize(("kind", "blocks"), [("chat", 400), ("retrieval", 400)])
def test_it_beats_lru_when_space_is_short(kind, blocks):
    ours, lru = gain(kind, 2000, blocks)
    assert ours > 1.1 * lru


def test_it_keeps_part_of_a_loop_that_does_not_fit():
    ours, lru = gain("loop", 3000, 1000)
    assert lru == 0 < 0.15 < ours


@pytest.mark.parametrize("kind", ["agents", "bursts", "scans"])
def test_it_keeps_up_where_lru_is_good(kind):
    ours, lru = gain(kind, 1500, 1000)
    assert ours >= 0.98 * lru


def test_a_conversation_is_told_from_a_shared_head():
    history, head = Notes(), range(4)
    for start in (100, 200, 300):
        request(history, [*head, *range(start, start + 40)])
    use = request(history, [*head, *range(200, 244)])
    assert [role_of(claim.kind) for claim in use.claims] == [SHARED, CONTINUED, ADDED]
    assert [claim.stop // 16 for claim in use.claims] == [4, 44, 48]


def test_a_request_in_steps_leaves_what_it_would_in_one():
    whole, stepped = Notes(), Notes()
    for history, steps in (
        (whole, [range(90)]),
        (stepped, [range(7), range(7, 50), range(50, 90)]),
    ):
        request(history, range(30))
        request(history, *steps)
    assert whole.tick == stepped.tick == 2
    assert whole.take_marks(range(90)) == stepped.take_marks(range(90))
    states = [Forecast().after(history.take_events()).state for history in (whole, stepped)]
    assert np.frombuffer(states[0]) == pytest.approx(np.frombuffer(states[1]))


@pytest.mark.parametrize("state", [b"short", b"\xff" * len(Forecast().state)], ids=["cut", "nan"])
def test_a_damaged_forecast_is_refused(state):
    with pytest.raises(ValueError):
        Forecast(state)


def test_leases_for_earlier_traffic_do_not_starve_what_follows():
    source = traffic.Source(1)
    kinds = (traffic.retrieval, traffic.agents)
    prompts = [prompt for kind in kinds for prompt in itertools.islice(kind(source), 1000)]

    def hits_after_the_shift(policy):
        traces = (Trace(prompts[:stop], 512, 512) for stop in (1000, 2000))
        before, after = (hit_rates(trace, policy, [2000 * 512])[0] for trace in traces)
        return after - before

    assert hits_after_the_shift("default") >= 0.98 * hits_after_the_shift("lru")
