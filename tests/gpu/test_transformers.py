import torch

import kvkeep
from tests.tiny import tiny_model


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
