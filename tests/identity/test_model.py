import dataclasses
import pickle

import pytest

from kvkeep import Model

SHARD = Model("m", "w", tp_size=2, pp_size=2, cp_size=2, config={"rope": 1})
OTHER = {"name": None, "weights": "x", "config": {"rope": 2}}
OTHER |= {
    f"{axis}_{part}": n for axis in ("tp", "pp", "cp") for part, n in (("rank", 1), ("size", 4))
}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Model)])
def test_every_field_is_in_the_namespace(field):
    other = dataclasses.replace(SHARD, **{field: OTHER[field]})
    assert other.namespace("layout") != SHARD.namespace("layout")
    shared = other.namespace("layout", replicated=True) == SHARD.namespace(
        "layout", replicated=True
    )
    assert shared == (field == "tp_rank")


def test_names_are_never_confused():
    names = [None, "None", "", "a/b", "a_b", "a b", "../a", "模型", "\udc80"]
    assert len({Model(name, "w").namespace(None) for name in names}) == len(names)


def test_unidentified_weights_are_shared_only_with_copies(caplog):
    model = Model("m")
    assert len(caplog.records) == 1
    assert pickle.loads(pickle.dumps(model)).namespace(None) == model.namespace(None)
    assert Model("m").namespace(None) != model.namespace(None)


def test_a_rank_outside_its_size_is_refused():
    with pytest.raises(ValueError, match="tp_rank=2 with tp_size=2"):
        Model("m", "w", tp_rank=2, tp_size=2)


def test_a_config_that_is_not_plain_data_is_refused():
    with pytest.raises(TypeError, match="cannot be part of a key"):
        Model("m", "w", config={"hook": object()}).namespace(None)
