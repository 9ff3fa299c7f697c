from tests.integration.sglang.server import RESTORABLE, prompt, save_model, serving


def test_a_sliding_window_model_hits_through_its_side_pool(tmp_path, capsys):
    # No model with a window of its own runs on CPU. This one is wider than the prompt, so that
    # Llama, whose first layer SGLang then keeps in the side pool, still computes what it should.
    window = {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0], "sliding_window": 1024}
    with serving(save_model(tmp_path / "model", 0, **window), tmp_path / "store") as server:
        computed, restored = (server.ask(prompt("window")) for _ in range(2))
    assert (computed.from_storage, restored.from_storage) == (0, RESTORABLE)
    assert restored.agrees_with(computed)
    assert "hybrid_swa=True" in capsys.readouterr().out
