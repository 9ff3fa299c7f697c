"""Tiny models with random weights, and Transformers' own results to compare with."""

import peft
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import DynamicCache, PreTrainedTokenizerFast

from tests.tiny import tiny_model

VOCABULARY = 256
_SHARED = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
_OWN = {
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 8,
        "sliding_window": 40,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "initializer_range": 0.05,
    },
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 32,
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}


def tiny(kind="llama", seed=0, **changes):
    return tiny_model(kind, seed, **_SHARED | _OWN.get(kind, {}) | changes)


def lora():
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)


def byte_tokenizer(chat_template="<{{ messages[0].content }}>"):
    """One token a character, for all of ASCII."""
    characters = [chr(code if code < 128 else code + 128) for code in range(VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({char: code for code, char in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)


def text(length, seed=0):
    return torch.randint(2, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


def join(*parts):
    return torch.cat(parts, dim=1)


def left_padded(*rows):
    width = max(row.shape[1] for row in rows)
    tokens = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def plain(model, *args, **kwargs):
    """`generate` as it is without kvkeep."""
    return type(model).generate(model, *args, **kwargs)


@torch.no_grad()
def own_cache(model, tokens, *stops):
    """Transformers' cache after a forward pass up to each stop."""
    cache = DynamicCache(config=model.config)
    for start, stop in zip((0, *stops), stops, strict=False):
        positions = torch.arange(start, stop)[None]
        model(
            tokens[:, start:stop], past_key_values=cache, position_ids=positions, logits_to_keep=1
        )
    return cache


WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def assert_same(actual, expected, atol=2e-4):
    """Rounding depends on how a prompt is cut into passes, so only like passes agree exactly."""
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=atol, rtol=0)
