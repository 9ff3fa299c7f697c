from kvkeep import Kind, Model
from tests.engine import BLOCK_BYTES, MODEL, Engine, prompt


def test_each_identity_has_one_row_that_says_what_sets_it_apart(cli, open_store):
    with open_store() as store:
        for rank in (0, 1):
            shard = Model(MODEL.name, "w", rank, 2)
            Engine(store, model=shard, kinds={1: Kind.window(1000)}).save(prompt(1, 8 << rank))
        Engine(store, model=Model("idle", "w"))
    sizes = [(own["identity"]["tp_rank"], own["bytes"]) for own in cli("ls", "--json")]
    assert sizes == [(0, {"disk": 8 * BLOCK_BYTES}), (1, {"disk": 16 * BLOCK_BYTES})]
    _, _, last = cli("ls").splitlines()
    assert " ".join(last.split()).startswith("org/model 256 KiB weights w, tp_rank 1, dtype")
