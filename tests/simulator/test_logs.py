import gzip
import json

import pytest

from tests.simulator.log import LINES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "not one JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"hash_ids": [1]}', "input_length"),
        (b'{"hash_ids": [[1]], "input_length": 5}', "hash_ids"),
        (b'{"hash_ids": [1, 2, 3], "input_length": 48}', "--block-tokens"),
        (b'{"note": "\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_line_is_named(simulate, line, cause):
    output = simulate(LINES[0].encode() + b"\n\n" + line, status=1)
    assert "line 3" in output
    assert cause in output


@pytest.mark.parametrize("save", [gzip.compress, lambda data: data.decode().encode("utf-16")])
def test_gzip_and_utf_16_read_as_plain_text(simulate, save):
    text = "\r\n".join(LINES).encode()
    assert simulate(save(text), "--json") == simulate(text, "--json")
    assert "cannot read" in simulate(save(text)[:-9], status=1)


def test_token_ids_need_no_tokenizer_and_models_share_nothing(simulate):
    log = "\n".join(json.dumps({"model": name, "prompt": [*range(32)]}) for name in "abca")
    assert simulate(log, "--capacity-tokens", 1000, "--json")["hit_rate"] == 1 / 4
