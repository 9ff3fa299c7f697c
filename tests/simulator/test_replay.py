import pytest

from tests.simulator.log import LINES


@pytest.mark.parametrize(("policy", "blocks"), [("lru", 3), ("default", 3), ("optimum", 4)])
@pytest.mark.parametrize("text", ["\n".join(LINES), "\ufeff" + "\r\n \r\n".join(LINES) + "\r\n"])
def test_the_hit_rate_is_leading_stored_tokens_over_all(simulate, text, policy, blocks):
    result = simulate(text, "--capacity-tokens", 1600, "--policy", policy, "--json")
    assert result["hit_rate"] == blocks * 512 / 4400
