"""Tiny models with random weights, large enough that every token of a prompt moves the output."""

import json
import random

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.tiny import tiny_model

VOCABULARY = 1024
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def prompt(seed, tokens=600):
    return random.Random(seed).choices(range(10, VOCABULARY), k=tokens)


def llama(folder, seed=0):
    return _save("llama", folder, seed)


def windowed(folder):
    kinds = ["sliding_attention", "full_attention"] * 2
    return _save("gemma3_text", folder, sliding_window=128, layer_types=kinds)


def recurrent(folder):
    return _save(
        "qwen3_next",
        folder,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    )


def sighted(folder):
    """BLIP-2, which puts 8 tokens for its image before the prompt."""
    words = {f"w{number}": number for number in range(1, VOCABULARY)} | {"<image>": 0}
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    pixels = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Blip2Processor(pixels, tokenizer, num_query_tokens=8).save_pretrained(folder)
    small = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": VOCABULARY, "ffn_dim": 128, "architectures": ["OPTForCausalLM"]}
    config = transformers.Blip2Config(
        vision_config=small | {"intermediate_size": 128, "image_size": 32, "patch_size": 8},
        qformer_config=small | {"intermediate_size": 128},
        text_config=small | text | {"model_type": "opt"},
        num_query_tokens=8,
        image_token_index=0,
    )
    torch.manual_seed(0)
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def eagle(folder, seed=0):
    """An EAGLE draft for `llama`."""
    draft = tiny_model("llama", seed, **_SHAPE | {"num_hidden_layers": 1})
    config, layer = draft.config, draft.model.layers.state_dict(prefix="layers.")
    del layer["layers.0.input_layernorm.weight"]
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    save_file(layer | {"fc.weight": torch.randn(128, 256) / 10}, folder / "model.safetensors")
    return folder


def adapter(folder, seed):
    """A LoRA adapter for `llama`."""
    torch.manual_seed(seed)
    tensors = {}
    for layer in range(_SHAPE["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        tensors[f"{name}.lora_A.weight"] = torch.randn(8, 128) / 10
        tensors[f"{name}.lora_B.weight"] = torch.randn(128, 8) / 10
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").unlink(missing_ok=True)  # vLLM may have it mapped
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def spoil(path):
    """Flips a bit in each kilobyte of a stored file."""
    data = bytearray(path.read_bytes())
    data[::1024] = bytes(byte ^ 1 for byte in data[::1024])
    path.write_bytes(data)


def _save(kind, folder, seed=0, **changes):
    tiny_model(kind, seed, **_SHAPE | changes).save_pretrained(folder)
    return folder
