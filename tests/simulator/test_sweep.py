import json

import pytest

from tests.simulator.log import LINES


def test_a_sweep_says_what_to_buy_on_a_page_that_needs_nothing_else(simulate, tmp_path):
    output = simulate("\n".join(LINES), "--token-bytes", 2048, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for text in (output, page):
        assert "Disk: 4 MiB restores 46.5%" in text
    assert page.count("<polyline") == 3
    assert not any(word in page for word in ("<b>log", "http", "<script"))


@pytest.mark.parametrize(
    "stamps",
    [
        (0, 3_600_000),
        (1.7e9, 1.7e9 + 3600),
        (1_700_000_000_000, 1_700_003_600_000),
        ("2025-01-01T10:00:00Z", "2025-01-01T12:00:00+01:00"),
    ],
)
def test_the_advice_says_how_long_the_log_is_and_what_it_would_write(simulate, stamps):
    log = "\n".join(json.dumps({"timestamp": t, "body": {"prompt": [1] * 16}}) for t in stamps)
    output = " ".join(simulate(log, "--token-bytes", 1024).split())
    assert "covers 1 hour" in output
    assert "384 KiB a day. That is 24.0 times the disk" in output


def test_the_page_never_replaces_the_log(simulate, tmp_path):
    (link := tmp_path / "page.html").symlink_to("<b>log.jsonl")
    assert "is the log itself" in simulate(LINES[0], "--html", link, status=1)
    assert link.read_text() == LINES[0]
    assert "Tokens" not in simulate(LINES[0], "--html", tmp_path / "no/page.html", status=1)
