from pathlib import Path

from kvkeep.tiers.records.folder import Folder
from tests.engine import Engine, prompt

PROMPT = prompt(1, 8)


def test_pins_that_are_cut_off_do_not_pile_up(open_store, folder, monkeypatch):
    cache = Engine(open_store()).cache
    cache.pin(PROMPT)
    before = set(Folder(folder).path.glob("pins/*"))
    with monkeypatch.context() as patch:  # as if it were killed before it names the file
        patch.setattr(Path, "rename", lambda *_: None)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        cache.pin(prompt(2, 8))
    cache.pin(PROMPT)
    assert set(Folder(folder).path.glob("pins/*")) == before
