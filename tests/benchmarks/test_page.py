import time
from xml.etree import ElementTree

import pytest

from benchmarks import chart, results
from benchmarks.profiles import Figure, median, profiled
from benchmarks.report import Cell
from benchmarks.results import Result
from benchmarks.tables import tables
from kvkeep.workers import Workers


def rate(kvkeep, peer=4, limit=10, **rest):
    return Cell.against("Load", "GB/s", kvkeep, {"a": peer, "b": 1}, {"memcpy": limit}, **rest)


@pytest.mark.parametrize(
    ("kvkeep", "peer", "met"), [(8, 4, True), (7.9, 4, False), (8.5, 9, True), (8.4, 9, False)]
)
def test_the_goal_is_twice_the_best_peer_or_most_of_the_limit(kvkeep, peer, met):
    assert rate(kvkeep, peer).met is met


def test_a_time_is_judged_against_the_quickest_peer():
    def met(ms):
        return Cell.against("Load", "ms", ms, {"a": 10, "b": 50}, {}, less_is_better=True).met

    assert met(5) and not met(6)


def test_a_miss_shows_the_profile_of_its_median_round():
    rounds = [Figure(3, "quick"), Figure(1, "slow"), Figure(2, "middle")]
    text = tables([rate(median(rounds), column="Cold"), rate(Figure(9, "met"), column="Warm")])
    assert "| Load | **2** / 4 / 10 | 9 / 4 / 10 |" in text
    assert "| Load: Cold | 0.50× peer, 20% of limit | middle |" in text
    assert "met" not in text


def test_a_profile_charges_each_stage_its_own_cpu_time():
    def spin():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    busy, idle = Workers("busy", 1), Workers("idle", 1)
    stages = profiled(lambda: busy.submit(spin).result()).stages
    busy.stop(), idle.stop()
    assert stages["busy"] >= 0.02 > stages["idle"]


def test_a_regression_is_told_from_a_slower_machine():
    def worse(cell):
        return results.regressions(Result("", [rate(8)]), Result("", [cell]))

    assert worse(rate(6)) == ["Load: 8 → 6 GB/s"]
    assert not worse(rate(6, limit=7.5))
    assert not worse(rate(8, limit=20))


def test_results_come_back_as_they_were_written(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    result = Result("2 cores", [rate(Figure(1, "why")), Cell.at_most(1, "ms", "Idle", 0.0)])
    results.write("some", result)
    assert results.read("some") == result


def test_a_label_stays_text_in_the_chart():
    drawn = ElementTree.fromstring(chart.svg([rate(8, chart="<a> & b")]))
    assert "<a> & b" in drawn.itertext()
