"""kvkeep's figures on vLLM's own /metrics, beside vLLM's."""

import json
import time
import urllib.request
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.integration.vllm.models import prompt
from tests.integration.vllm.serving import ask, ask_after_reset, serve

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
PAIRS = {
    "kvkeep_prompt_tokens_total": "vllm:prompt_tokens_total",
    "kvkeep_spec_steps_total": "vllm:spec_decode_num_drafts_total",
    "kvkeep_spec_proposed_tokens_total": "vllm:spec_decode_num_draft_tokens_total",
    "kvkeep_spec_accepted_tokens_total": "vllm:spec_decode_num_accepted_tokens_total",
}


def scrape(server):
    """Sums over labels. Counts reach the store about once a second, so this lets them settle."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(60):
        time.sleep(0.5)
        figures = Counter()
        with direct.open(f"{server.url}/metrics") as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for sample in family.samples:
                    figures[sample.name] += sample.value
        if all(figures[ours] == figures[theirs] for ours, theirs in PAIRS.items()):
            return figures
    raise AssertionError({name: figures[name] for pair in PAIRS.items() for name in pair})


def test_our_figures_agree_with_vllms_under_speculation(llama, tmp_path):
    options = ("--speculative-config", json.dumps(NGRAM))
    question = prompt("metrics", 150) * 2
    with serve(llama, tmp_path / "store", tmp_path / "vllm.log", *options) as server:
        ask(server, question, tokens=1)
        cold = scrape(server)
        # With two tokens to choose from, the answer soon repeats itself, which gives drafts.
        assert ask_after_reset(server, question, tokens=60, allowed_token_ids=[5, 6]).cached == 256
        warm = scrape(server)

    assert [cold["kvkeep_cache_hit_rate"], cold["kvkeep_misses_total"]] == [0, 1]
    assert "kvkeep_spec_accept_length" not in cold
    assert warm["kvkeep_cache_hit_rate"] == 256 / 600
    assert warm["kvkeep_saved_seconds_total"] > 0
    _, steps, proposed, accepted = (warm[theirs] for theirs in PAIRS.values())
    assert warm["kvkeep_spec_accept_rate"] == accepted / proposed
    assert warm["kvkeep_spec_accept_length"] == accepted / steps + 1
