"""What another process can do between the steps of a write."""

import threading

import pytest

from kvkeep.tiers.disk import DiskTier
from kvkeep.tiers.folder import Folder
from kvkeep.tiers.tier import Tier
from tests.engine import BLOCK_BYTES, Engine, entry_files, prompt

PROMPT = prompt(1, 8)


@pytest.mark.parametrize(("memory", "disk"), [("16MiB", "64MiB"), ("16MiB", 0), (0, "64MiB")])
def test_replicas_that_save_one_prompt_at_once_store_it_once(open_store, monkeypatch, memory, disk):
    stores = [open_store(memory, disk) for _ in range(2)]
    engines, publish = list(map(Engine, stores)), Tier.publish
    both = {name: threading.Barrier(2, timeout=60) for name in ("memory", "disk")}

    def publish_together(tier, slots):
        if slots:
            both[tier.name].wait()
        return publish(tier, slots)

    with monkeypatch.context() as patch:
        patch.setattr(Tier, "publish", publish_together)
        (other := threading.Thread(target=engines[1].save, args=(PROMPT,))).start()
        assert engines[0].save(PROMPT) == 8
        other.join()
        assert [store.flush() for store in stores] == [0, 0]
    for tier in filter(None, stores[0]._runtime().tiers):
        assert [size for _, _, size in tier.usage()] == [8 * BLOCK_BYTES]
    assert len(entry_files(stores[0].settings.dir)) == bool(disk)
    assert engines[1].load(PROMPT) == 8


def test_a_write_that_outlasts_its_ledger_leaves_no_file_uncounted(open_store, folder, monkeypatch):
    store, write = open_store(), DiskTier.write

    def write_late(*args):
        (Folder(folder).path / "ledger.db").unlink()
        open_store(memory=0).flush()  # rebuilds it, from a folder that is still empty
        write(*args)

    with monkeypatch.context() as patch:
        patch.setattr(DiskTier, "write", write_late)
        Engine(store).save(PROMPT)
        assert store.flush() == 1
    assert not entry_files(folder)
