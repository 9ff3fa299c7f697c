"""No CPU server speculates, so a stand-in for the scheduler's batch does here."""

from types import SimpleNamespace

from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvkeep.engines.sglang.requests import Requests
from kvkeep.metrics.events import Decode
from tests.integration.sglang.inside import parts


def test_only_speculative_steps_count_as_decodes():
    parts.launch(speculative_num_draft_tokens=4)
    events, result = [], SimpleNamespace(num_correct_drafts=5)
    requests = Requests(identity=None, pool=None, record=events.append)
    parts.OPEN.append(requests.close)
    for algorithm in (SpeculativeAlgorithm.NONE, SpeculativeAlgorithm.NGRAM):
        batch = SimpleNamespace(
            forward_mode=ForwardMode.DECODE, spec_algorithm=algorithm, reqs=["one", "two"]
        )
        requests.after_batch(None, batch, result)
    assert events == [Decode(steps=2, proposed_tokens=6, accepted_tokens=5)]
