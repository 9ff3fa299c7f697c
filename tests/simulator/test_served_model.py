import json

from tests.engines.transformers.models import byte_tokenizer, tiny


def test_templates_get_what_a_server_would_give_them(simulate, tmp_path):
    tiny().config.save_pretrained(tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{{ head }}{% for _, value in messages[0].tool_calls[0].function.arguments | items %}"
        "{{ value }}{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": "xyz"}'}}]}
    chat = {"messages": [message], "chat_template_kwargs": {"head": "ab"}}
    log = "\n".join(map(json.dumps, [chat, {"prompt": ["cut\ud83d"]}]))
    assert simulate(log, "--model", tmp_path / "model", "--json")["prompt_tokens"] == 5 + 4


def test_chat_requests_go_through_the_models_template(simulate, tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    text = "文書" + "text" * 12  # the tokenizer passes over the first two
    contents = [text + "a", [{"type": "text", "text": text + "b"}]]
    requests = [{"messages": [{"role": "user", "content": content}]} for content in contents]
    log = "\n".join(json.dumps(r, ensure_ascii=False) for r in [requests[0], {"body": requests[1]}])
    assert "--model" in simulate(log, status=1)
    result = simulate(log, "--model", tmp_path / "model", "--json")
    assert result["hit_rates"]["default"][-1] == 48 / 102
    numbers = sum(2 * layer.self_attn.k_proj.out_features for layer in model.model.layers)
    assert result["token_bytes"] == 2 * numbers
