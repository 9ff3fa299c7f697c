import pytest
import torch

from kvkeep.layout.pages import Pages


def kv(*shape, dtype=torch.float16):
    return torch.zeros(shape or (8, 2, 4), dtype=dtype)


def test_layouts_of_equal_size_have_different_signatures():
    shared = kv()
    layouts = [
        [kv(), kv()],
        [(kv(), kv())],
        [(kv(), None, kv())],
        [kv(8, 10), kv(8, 6)],
        [kv(8, 6), kv(8, 10)],
        [kv(), None, kv()],
        [shared, shared],
        [kv(), kv(dtype=torch.bfloat16)],
        [kv(), kv(8, 4, 2)],
        [kv(), kv(8, 4, 2).transpose(1, 2)],
        [kv(), kv(8, 1, 2, 4)],
        {"a": kv(), "b": kv()},
    ]
    assert len({Pages(layers).signature for layers in layouts}) == len(layouts)


def test_the_pool_size_and_the_order_of_a_dict_do_not_matter():
    small = Pages({"a": kv(8, 2), "b": kv(8, 3)})
    assert Pages({"b": kv(99, 3), "a": kv(99, 2)}).signature == small.signature


def test_a_shared_tensor_is_stored_once():
    shared = kv()
    assert Pages([shared, (shared[:], None)]).block_bytes == Pages([shared]).block_bytes == 16


def test_a_permuted_block_is_still_one_run():
    layer = kv(8, 16, 2, 4).permute(0, 2, 1, 3)
    assert Pages([layer]).runs().tolist() == [[layer.data_ptr(), 256, 256]]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (kv(9, 2, 4), "has 9 blocks"),
        (torch.tensor(1.0), "has no axis 0"),
        (kv(8, 0), "is empty"),
        (kv(1, 4).expand(8, 4), "is expanded"),
        (torch.empty(8, 4, device="meta"), "not a plain tensor"),
        ((kv(), "text"), "holds a str"),
        ([[kv()]], "holds a list"),
    ],
)
def test_a_senseless_layer_is_named(bad, cause):
    with pytest.raises((TypeError, ValueError), match=f"layer 'odd'.*{cause}"):
        Pages({"fine": kv(), "odd": bad})


def test_layers_without_a_tensor_are_refused():
    with pytest.raises(ValueError, match="no tensor"):
        Pages([None, (None, None)])
