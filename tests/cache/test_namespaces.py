import dataclasses

import pytest

from kvkeep import Kind
from kvkeep.cache.namespaces import Namespaces
from kvkeep.layout.groups import Group
from tests.engine import MODEL

GROUP = Group(Kind.window(8), 4, 64, "signature", dtype="float16")
OTHER = {"kind": Kind.window(9), "block_tokens": 8, "block_bytes": 128, "signature": "another"}
OTHER |= {"replicated": True, "dtype": "bfloat16"}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Group)])
def test_every_field_of_any_group_is_in_every_namespace(field):
    other = dataclasses.replace(GROUP, **{field: OTHER[field]})
    alike, unlike = (Namespaces.of(MODEL, [GROUP, second]).ids for second in (GROUP, other))
    assert len({*alike, *unlike}) == 4


def test_the_encryption_key_is_in_the_namespace():
    assert len({Namespaces.of(MODEL, [GROUP], key).ids for key in (b"", b"one", b"two")}) == 3


@pytest.mark.parametrize("setting", ["redis://:hunter2@cache", '{"key": "hunter2"}', "pw=hunter2"])
def test_a_setting_that_could_hold_a_credential_is_recorded_as_a_digest(setting):
    model = dataclasses.replace(MODEL, config={"extra": setting, "engine": "vllm 1.0+cpu"})
    namespaces = Namespaces.of(model, [GROUP])
    assert "hunter2" not in str(namespaces.describe())
    assert namespaces.identity["config.engine"] == "vllm 1.0+cpu"
