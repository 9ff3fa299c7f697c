import pytest
import torch

import kvkeep
from tests.tiny import tiny_model

KINDS = {
    "llama": {},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
}
OPTIONS = {"max_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}


def test_a_second_question_reuses_the_document_from_disk(device, tmp_path, caplog):
    shape = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 3}
    model = tiny_model(**shape, intermediate_size=256, eos_token_id=None).to(device)
    document, first, second = (torch.randint(512, (1, n), device=device) for n in (640, 9, 9))

    def ask(question):
        prompt = torch.cat([document, question], dim=1)
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=8,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )

    cold = ask(second)
    with kvkeep.Store(tmp_path, memory="64MiB") as store, kvkeep.attach(model, store=store):
        ask(first)
    with kvkeep.Store(tmp_path, memory="64MiB") as store, kvkeep.attach(model, store=store) as kept:
        warm = ask(second)

    assert kept.last.cached_tokens == 640
    assert torch.equal(warm.sequences, cold.sequences)
    torch.testing.assert_close(warm.logits, cold.logits, atol=2e-3, rtol=0)
    assert not [record for record in caplog.records if record.name == "kvkeep"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("side_stream", [False, True])
def test_every_kind_of_layer_hits(device, tmp_path, caplog, kind, padding, side_stream):
    model = tiny_model(kind, pad_token_id=0, eos_token_id=None, **KINDS[kind]).to(device)
    prompts = torch.randint(2, 256, (2, 200), device=device)
    prompts[0, : 0 if kind == "lfm2" else padding] = 0
    inputs = {"input_ids": prompts, "attention_mask": (prompts != 0).long()}
    cold = model.generate(**inputs, **OPTIONS)
    torch.cuda.synchronize(device)

    with (
        torch.cuda.stream(torch.cuda.Stream(device) if side_stream else None),
        kvkeep.Store(tmp_path, memory="64MiB") as store,
        kvkeep.attach(model, store) as kept,
    ):
        model.generate(**inputs, **OPTIONS)
        warm = model.generate(**inputs, **OPTIONS)

    assert kept.last.cached_tokens >= 2 * 176
    assert torch.equal(warm.sequences, cold.sequences)
    torch.testing.assert_close(warm.logits, cold.logits, atol=2e-3, rtol=0)
    assert not [record for record in caplog.records if record.name == "kvkeep"]
