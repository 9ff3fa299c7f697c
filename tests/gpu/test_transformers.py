import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvkeep


def test_a_second_question_reuses_the_document_from_disk(device, tmp_path, caplog):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # so that attention, and with it wrong KV, shows in the logits
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config).to(device).eval()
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
