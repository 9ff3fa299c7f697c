"""Each phase moves its own figures, by what Transformers itself is seen to do."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers.generation import candidate_generator

import kvkeep
from kvkeep.inspection import Inspection, snapshot_of
from kvkeep.metrics.events import Miss, Prefill, Reason
from kvkeep.metrics.prometheus import exposition
from tests.engines.transformers.models import (
    byte_tokenizer,
    join,
    left_padded,
    lora,
    plain,
    text,
    tiny,
)

DOCUMENT = join(*[text(32)] * 5)
HIT_RATE, LENGTH, RATE = "cache_hit_rate", "spec_accept_length", "spec_accept_rate"


def named(name, **changes):
    return tiny(name_or_path=name, **changes)


def near(name="draft"):
    """A draft model that agrees with the target often, but not always."""
    draft = named(name)
    draft.lm_head.weight.data += 0.06 * torch.randn_like(draft.lm_head.weight)
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    return draft


def scrape(store, model="target"):
    store.flush()
    families = text_string_to_metric_families(exposition(snapshot_of(store.settings.dir)).decode())
    return {
        sample.name.removeprefix("kvkeep_"): sample.value
        for family in families
        for sample in family.samples
        if sample.labels == {"model": model}
    }


def prefills(store):
    store.flush()
    with Inspection(store.settings.dir) as inspection:
        return [request.prefill for request in reversed(inspection.requests(100))]


@pytest.fixture
def verified(monkeypatch):
    """What Transformers tells its drafters of each verification."""
    seen = Counter()
    for name in ("AssistedCandidateGenerator", "PromptLookupCandidateGenerator"):
        drafter = getattr(candidate_generator, name)

        def update(self, tokens, scores, matches, own=drafter.update_candidate_strategy):
            proposed = scores.shape[1] - 1
            seen.update(steps=int(proposed > 0), proposed=proposed, accepted=int(matches))
            return own(self, tokens, scores, matches)

        monkeypatch.setattr(drafter, "update_candidate_strategy", update)
    return seen


def test_each_gauge_moves_only_in_its_own_phase(store, verified):
    model, draft = named("target"), near()
    positions = []

    def note(_, __, inputs):
        positions.append(int(inputs["position_ids"][0, 0]))

    note.__module__ = "kvkeep.tests"  # or the hook would keep the calls uncached
    model.model.register_forward_pre_hook(note, with_kwargs=True)
    kvkeep.attach(model, store)
    prompted = restored = 0
    before = {}

    lookup, assisted = {"prompt_lookup_num_tokens": 4}, {"assistant_model": draft}
    for turn, drafting in enumerate([{}, {}, assisted, {}, lookup, assisted, {}]):
        prompt, during = join(DOCUMENT[:, : 40 + 20 * turn], text(9, seed=turn + 1)), []

        def after_step(*_, during=during, **__):
            during.append(scrape(store))
            return torch.tensor([False])

        positions.clear()
        answer = model.generate(
            prompt, max_new_tokens=12, stopping_criteria=[after_step], **drafting
        )
        assert len(during) > 1
        prompted += prompt.shape[1]
        restored += positions[0]  # the first pass starts where the hit ends
        after = scrape(store)

        # The prefill has set the hit rate by the first token, and no decode step touches it.
        assert {gauges[HIT_RATE] for gauges in (*during, after)} == {restored / prompted}
        assert after[HIT_RATE] != before.get(HIT_RATE)
        assert after["prefills_total"] == turn + 1
        for gauge in (LENGTH, RATE):
            assert during[0].get(gauge) == before.get(gauge)
            assert (after.get(gauge) != before.get(gauge)) <= bool(drafting)
        if verified["steps"]:
            assert after[LENGTH] == verified["accepted"] / verified["steps"] + 1
            assert after[RATE] == verified["accepted"] / verified["proposed"]
            assert after["spec_proposed_tokens_total"] == verified["proposed"]
        else:
            assert not {LENGTH, RATE} & after.keys()
        assert torch.equal(answer, plain(model, prompt, max_new_tokens=12))
        before = after
    assert 0 < verified["accepted"] < verified["proposed"]


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 4},
        {"assistant_early_exit": 1},
        {"assistant_model": near, "do_sample": True},
        {"assistant_model": near, "eos_token_id": list(range(2, 40))},
        {"assistant_model": near, "output_hidden_states": True},
    ],
    ids=["lookup", "early exit", "sampling", "end token", "uncached"],
)
def test_speculation_is_counted_as_transformers_counts_it(options, store, verified):
    model = named("target")
    kvkeep.attach(model, store)
    options = {name: value() if callable(value) else value for name, value in options.items()}
    model.generate(DOCUMENT, max_new_tokens=30, **options)
    figures = scrape(store)
    assert figures["prefills_total"] == 1
    assert [figures[f"spec_{name}_total"] for name in ("steps", "proposed_tokens")] == [
        verified["steps"],
        verified["proposed"],
    ]
    assert figures["spec_accepted_tokens_total"] == verified["accepted"]


def test_a_draft_is_restored_and_counted_once_a_call_under_its_own_name(store):
    model, draft = named("target"), near()
    handle = kvkeep.attach(model, store)
    for _ in range(2):
        model.generate(DOCUMENT, max_new_tokens=20, assistant_model=draft)
    for name in ("target", "draft"):
        figures = scrape(store, name)
        assert (figures["prefills_total"], figures["restored_tokens_total"]) == (2, 159)
    assert LENGTH not in scrape(store, "draft")
    handle.detach()
    assert "generate" not in vars(draft)


def test_a_draft_with_the_targets_name_is_not_counted(store):
    model = named("target")
    kvkeep.attach(model, store)
    model.generate(DOCUMENT, max_new_tokens=20, assistant_model=near("target"))
    assert scrape(store)["prefills_total"] == 1


def test_a_target_keeps_no_draft_alive(store):
    model, draft = named("target"), near()
    kvkeep.attach(model, store)
    model.generate(DOCUMENT, max_new_tokens=5, assistant_model=draft)
    store.flush()
    draft = weakref.ref(draft)
    gc.collect()
    assert draft() is None


def test_a_draft_that_samples_for_another_vocabulary_is_left_alone(store):
    model, draft = named("target"), named("draft", vocab_size=300)
    kvkeep.attach(model, store)
    tokenizers = {"tokenizer": byte_tokenizer(), "assistant_tokenizer": byte_tokenizer()}
    tokenizers["assistant_tokenizer"].add_tokens([f"<{n}>" for n in range(44)])
    printable = DOCUMENT % 94 + 33
    model.generate(printable, assistant_model=draft, do_sample=True, max_new_tokens=8, **tokenizers)
    assert "another vocabulary" in prefills(store)[0].miss.detail


def test_each_distinct_prompt_is_one_prefill_without_its_padding(store):
    model = named("target")
    kvkeep.attach(model, store)
    batch = left_padded(text(100), text(70, seed=1), text(100))
    model.generate(**batch, max_new_tokens=2, num_beams=2)
    assert sorted(prefill.prompt_tokens for prefill in prefills(store)) == [70, 100]
    figures = scrape(store)
    assert figures["computed_tokens_total"] == 170
    assert figures["compute_seconds_total"] > 0


def test_an_uncacheable_call_is_a_miss_that_says_why(store):
    model = named("target")
    kvkeep.attach(model, store)
    model.generate(inputs_embeds=torch.ones(1, 50, 32), max_new_tokens=2)
    batch = left_padded(text(100), text(70, seed=1), text(100))
    model.generate(**batch, max_new_tokens=2, output_hidden_states=True)
    embeddings = Miss(Reason.UNCACHEABLE, "the call has no input_ids, or has inputs_embeds")
    states = Miss(Reason.UNCACHEABLE, "the call has output_hidden_states")
    assert prefills(store) == [
        Prefill(50, 0, embeddings),
        Prefill(100, 0, states),
        Prefill(70, 0, states),
    ]
    assert scrape(store)[HIT_RATE] == 0


CHANGES = {
    "attention 'sdpa' (here 'eager')": lambda model: model.set_attn_implementation("eager"),
    "adapter None (here 'default')": lambda model: model.add_adapter(lora()),
    "name 'target' (here 'other')": lambda model: setattr(model, "name_or_path", "other"),
}


@pytest.mark.parametrize("difference", CHANGES)
def test_a_miss_names_what_differs(difference, store):
    model = named("target")
    kvkeep.attach(model, store)
    model.generate(DOCUMENT, max_new_tokens=1)
    store.flush()
    CHANGES[difference](model)
    model.generate(DOCUMENT, max_new_tokens=1)
    miss = prefills(store)[-1].miss
    assert miss.reason == Reason.OTHER_IDENTITY
    assert difference in miss.detail
