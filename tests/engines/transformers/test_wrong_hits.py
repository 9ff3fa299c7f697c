"""Whatever changes the KV of the same tokens is a miss, or runs uncached and says why."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import types

import peft
import pytest
import torch
import transformers
from accelerate.hooks import (
    AlignDevicesHook,
    ModelHook,
    add_hook_to_module,
    remove_hook_from_module,
)
from torch.utils._python_dispatch import BaseTorchDispatchMode
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    DynamicCache,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.integrations.moe import ExpertsInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import kvkeep
from kvkeep.engines.transformers.identity.model import Identity
from tests.engines.transformers.models import WITH_LOGITS, assert_same, lora, plain, text, tiny

PROMPT = text(70)


def cached(model, handle, prompt=PROMPT, **options):
    """Generates, checks the result against plain Transformers, and returns the tokens reused."""
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    actual = model.generate(prompt, **options, **WITH_LOGITS)
    expected = plain(base, prompt, **options, **WITH_LOGITS)
    assert handle.last.reason is None
    assert_same(
        actual,
        expected,
        atol=0.3 if base.dtype != torch.float32 or torch.is_autocast_enabled("cpu") else 2e-4,
    )
    return handle.last.cached_tokens


def keys(model):
    return model.model.layers[0].self_attn.k_proj


def train_a_step(model):
    model(PROMPT, labels=PROMPT).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


CHANGES = {
    "an optimizer step": train_a_step,
    "one element": torch.no_grad()(lambda m: keys(m).weight[3, 5].add_(1)),
    "a write through data": lambda m: keys(m).weight.data.mul_(2),
    "one embedding through data": lambda m: m.model.embed_tokens.weight.data[PROMPT[0, 0]].neg_(),
    "one element through data": lambda m: keys(m).weight.data[5, 3].add_(50),
    "a new parameter": lambda m: setattr(keys(m), "weight", keys(tiny(seed=1)).weight),
    "a loaded state": lambda m: m.load_state_dict(tiny(seed=1).state_dict()),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "a module's setting": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "an activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "the attention": lambda m: m.set_attn_implementation("eager"),
    "the dtype": lambda m: m.to(torch.float16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_a_miss(change, store):
    model = tiny()
    handle = kvkeep.attach(model, store)
    assert [cached(model, handle) for _ in range(2)] == [0, 64]
    CHANGES[change](model)
    assert [cached(model, handle) for _ in range(2)] == [0, 64]


@dataclasses.dataclass(slots=True)
class Slotted:
    vector: torch.Tensor


def cyclic(vector):
    holder = types.SimpleNamespace(vector=vector)
    holder.itself = holder
    return holder


HOLDERS = {
    "slots": Slotted,
    "a cycle": cyclic,
    "a closure": lambda vector: lambda: vector,
    "an unregistered module": lambda vector: [torch.nn.ParameterList([vector])],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_inside_any_object_on_a_module_is_in_the_key(holder, store):
    model, vector = tiny(), torch.zeros(32)
    keys(model).steering = HOLDERS[holder](vector)
    handle = kvkeep.attach(model, store)
    assert [cached(model, handle) for _ in range(2)] == [0, 64]
    vector.add_(1)
    assert cached(model, handle) == 0


def test_a_replaced_forward_of_an_unregistered_module_is_in_the_key():
    model, hidden = tiny(), torch.nn.Identity()
    keys(model).functions = {"rotary": hidden}  # as the `kernels` package keeps them
    before = Identity(model).read()
    hidden.forward = types.MethodType(torch.nn.Tanh.forward, hidden)
    assert Identity(model).read() != before


def defined(source, name="__main__", file="script.py"):
    """What `source` binds to `it`, as in a run of that file."""
    scope = {"__name__": name, "torch": torch}
    exec(compile(source, file, "exec"), scope)
    return scope["it"]


HELD = {
    "a lambda": "it = lambda x: x * GAIN",
    "a closure's function": "it = (lambda f: lambda x: f(x))(lambda x: x * GAIN)",
    "a helper's method": "class C:\n def scale(self, x): return x * GAIN\nit = C()",
    "a helper's property": "class C:\n gain = property(lambda self: GAIN)\nit = C()",
    "a hidden module": "class C(torch.nn.Module):\n def forward(_, x): return x * GAIN\nit = [C()]",
}


@pytest.mark.parametrize("held", HELD)
def test_own_code_that_a_module_holds_is_known_by_its_content(held):
    model, identities = tiny(), []
    for gain in "223":
        keys(model).helper = defined(HELD[held].replace("GAIN", gain))
        identities.append(Identity(model).read())
    assert identities[0] == identities[1] != identities[2]


def test_a_kernel_from_the_hub_has_kv_of_its_own(store):
    """It is known by its build, whatever state its Python keeps."""
    source = "state = torch.Generator()\ndef it(self, x): return state and x.sigmoid() * x * {}"
    file = f"/hub/kernels--org--activation/snapshots/{'a' * 40}/build/layers.py"
    model = tiny()
    handle, activation = kvkeep.attach(model, store), model.model.layers[0].mlp.act_fn
    assert cached(model, handle) == 0
    for build, expected in [(1, 0), (2, 0), (1, 64)]:
        kernel = defined(source.format(build), f"_activation_cuda_{build}.layers", file)
        activation.forward, activation._kernel_repo = types.MethodType(kernel, activation), object()
        assert cached(model, handle) == expected


def test_registered_experts_are_in_the_key(monkeypatch):
    model, identities = tiny("mixtral"), {}
    monkeypatch.setitem(ExpertsInterface._global_mapping, "own", without_rope)
    for name in ("grouped_mm", "batched_mm", "own"):
        model.config._experts_implementation = name
        identities[name] = Identity(model).read()
    assert identities["grouped_mm"] == identities["batched_mm"] != identities["own"]


def test_an_opaque_object_on_a_module_runs_uncached(store):
    model = tiny()
    keys(model).noise = torch.Generator()
    handle = kvkeep.attach(model, store)
    model.generate(PROMPT, max_new_tokens=1)
    assert "holds a Generator" in handle.last.reason


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_silent_write_is_never_saved_under_the_old_weights(kind, store):
    model, original = tiny(kind), tiny(kind)
    handle = kvkeep.attach(model, store)
    model.model.layers[0].mlp.down_proj.weight.data[5, 3] += 50
    assert [cached(model, handle) for _ in range(3)] == [0, 0, 64]
    assert cached(original, kvkeep.attach(original, store)) == 0


def test_a_write_that_is_undone_after_its_call_leaves_no_trace(store):
    model = tiny()
    handle, weight = kvkeep.attach(model, store), keys(model).weight.data
    kept, weight[5, 3] = weight[5, 3].clone(), 50
    assert cached(model, handle) == 0
    weight[5, 3] = kept
    assert cached(model, handle) == 0


def test_a_silent_write_in_the_middle_of_a_call_ends_its_saves(store):
    model, original = tiny("mistral"), tiny("mistral")

    def write_once(tokens, scores):
        if tokens.shape[1] == 73:
            keys(model).weight.data[5, 3] += 50
        return scores

    kvkeep.attach(model, store)
    answer = model.generate(PROMPT, max_new_tokens=30, logits_processor=[write_once])
    assert cached(original, kvkeep.attach(original, store), answer) == 64


GAIN = 1.0


class Custom(torch.nn.SiLU):
    shift = 0.0

    def forward(self, x):
        return self.scaled(x) + self.shift

    def scaled(self, x):
        return super().forward(x) * GAIN


def edited(self, x):
    return torch.nn.functional.silu(x) * 3


edited.__code__ = edited.__code__.replace(co_qualname="Custom.scaled")
edited.__qualname__ = "Custom.scaled"


def without_rope(queries, keys, *_):
    return queries, keys


def sharper(module, queries, *args, **kwargs):
    return sdpa_attention_forward(module, 2 * queries, *args, **kwargs)


PATCHES = {
    "a global": lambda patch: patch.setitem(globals(), "GAIN", 2.0),
    "a class attribute": lambda patch: patch.setattr(Custom, "shift", 1.0),
    "other code under the same name": lambda patch: patch.setattr(Custom, "scaled", edited),
    "a library's function": lambda patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", without_rope
    ),
    "a library's forward": lambda patch: patch.setattr(modeling_llama.LlamaMLP, "forward", edited),
    "a registered attention": lambda patch: patch.setitem(
        AttentionInterface._global_mapping, "sdpa", sharper
    ),
    "float32 precision": lambda patch: patch.setattr(
        torch.backends.mkldnn, "matmul", types.SimpleNamespace(fp32_precision="tf32")
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_change_outside_the_model_is_a_miss(name, store, monkeypatch):
    model = tiny()
    model.model.layers[0].mlp.act_fn = Custom()
    handle = kvkeep.attach(model, store)
    assert cached(model, handle) == 0
    with monkeypatch.context() as patch:
        PATCHES[name](patch)
        assert [cached(model, handle) for _ in range(2)] == [0, 64]
    assert cached(model, handle) == 64


def test_what_users_change_is_named_in_the_key():
    """So that `explain` can point to it. The version and the device are in no other part."""
    model = peft.get_peft_model(tiny(), lora()).get_base_model().eval()
    named = {
        "engine": f"transformers {transformers.__version__}",
        "device": "cpu",
        "attention": "sdpa",
        "adapter": "default",
        "training": False,
    }
    assert named.items() <= Identity(model).read().config.items()


def test_a_models_own_code_is_known_by_its_content(store):
    """As with `trust_remote_code` and a local folder, whose files may be edited."""
    source = inspect.getsource(modeling_llama).replace("from ...", "from transformers.")
    source = source.replace("from .conf", "from transformers.models.llama.conf")
    source = source.replace("@auto_docstring\n", "\n", 3).replace("    @auto_docstring\n", "")
    turned = source.replace("torch.cat((-x2, x1)", "torch.cat((x2, x1)")
    for code, expected in [(source, 0), (source, 64), (turned, 0)]:
        module = types.ModuleType(__name__)
        exec(compile(code, "modeling_own.py", "exec"), vars(module))
        torch.manual_seed(0)
        model = module.LlamaForCausalLM(tiny().config).eval()
        assert cached(model, kvkeep.attach(model, store)) == expected


STEERING = torch.nn.PReLU()


class Steered(torch.nn.Module):
    def forward(self, x):
        return STEERING(x)


def test_a_global_module_that_a_forward_calls_is_in_the_key():
    model = tiny()
    model.model.layers[0].mlp.act_fn = Steered()
    before = Identity(model).read()
    STEERING.weight.data.add_(1)
    assert Identity(model).read() != before


def test_autocast_has_kv_of_its_own(store):
    model = tiny()
    handle = kvkeep.attach(model, store)
    assert cached(model, handle) == 0
    with torch.autocast("cpu"):
        assert [cached(model, handle) for _ in range(2)] == [0, 64]
    assert cached(model, handle) == 64


def test_token_types_of_zero_have_kv_of_their_own(store):
    model = tiny("gpt2")
    handle = kvkeep.attach(model, store)
    assert cached(model, handle) == 0
    types = torch.zeros_like(PROMPT)
    assert [cached(model, handle, token_type_ids=types) for _ in range(2)] == [0, 64]


def test_weights_that_change_during_a_call_save_nothing(store):
    model = tiny()
    handle = kvkeep.attach(model, store)

    def double_once(tokens, scores):
        if tokens.shape[1] == 72:
            keys(model).weight.mul_(2)
        return scores

    answer = model.generate(PROMPT, max_new_tokens=30, logits_processor=[double_once])
    assert cached(model, handle, answer) == 0
    keys(model).weight.data.div_(2)
    assert cached(model, handle, answer) == 0


def test_a_model_is_known_by_its_name_and_its_weights(store, tmp_path):
    for seed, folder, expected in [(0, "a", 0), (0, "a", 64), (0, "b", 0), (1, "a", 0)]:
        tiny(seed=seed).save_pretrained(tmp_path / folder)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert cached(model, kvkeep.attach(model, store)) == expected


@pytest.mark.parametrize("attached", ["before wrapping", "after wrapping"])
def test_each_state_of_an_adapter_has_its_own_kv(attached, store):
    base = tiny()
    handle = kvkeep.attach(base, store) if attached == "before wrapping" else None
    model = peft.get_peft_model(base, lora())
    model.add_adapter("other", lora())
    model.eval()
    handle = handle or kvkeep.attach(model, store)

    for expected in (0, 64):
        for name in ("default", "other"):
            model.set_adapter(name)
            assert cached(model, handle) == expected
        with model.disable_adapter():
            assert cached(model, handle) == expected
    keys(base).set_scale("other", 0.5)
    assert cached(model, handle) == 0
    keys(base).lora_B["other"].weight.data.mul_(3)
    assert cached(model, handle) == 0
    model.merge_adapter()
    assert [cached(model, handle) for _ in range(2)] == [0, 64]

    model.unmerge_adapter()
    model.generate(PROMPT, max_new_tokens=1, adapter_names=["default"])
    assert "hook" in handle.last.reason


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_learned_prompts_run_uncached(config, store):
    base = tiny()
    handle = kvkeep.attach(base, store)
    assert cached(base, handle) == 0
    model = peft.get_peft_model(base, config(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    actual = model.generate(input_ids=PROMPT, **WITH_LOGITS)
    assert handle.last.reason
    handle.detach()
    assert_same(actual, model.generate(input_ids=PROMPT, **WITH_LOGITS), atol=0)


HOLE = torch.ones_like(PROMPT).index_fill(1, torch.tensor([20]), 0)
CALLS = {
    "inputs_embeds": {"inputs_embeds": torch.ones(1, 70, 32)},
    "position_ids": {"position_ids": torch.arange(70)[None] * 2},
    "attention mask": {"attention_mask": HOLE},
    "token types": {"token_type_ids": torch.ones_like(PROMPT)},
    "past_key_values": {"past_key_values": DynamicCache()},
    "output_hidden_states": {"output_hidden_states": True},
    "output_attentions": {"output_attentions": True},
    "use_cache": {"use_cache": False},
    "dynamic one": {"cache_implementation": "static"},
    "encoder_hidden_states": {"encoder_hidden_states": torch.ones(1, 3, 32)},
}


@pytest.mark.parametrize("reason", CALLS)
def test_a_call_that_no_key_describes_runs_uncached_and_says_why_once(reason, store, caplog):
    model = tiny("gpt2", add_cross_attention=reason == "encoder_hidden_states")
    handle = kvkeep.attach(model, store)
    for _ in range(2):
        actual = model.generate(PROMPT, **copy.deepcopy(CALLS[reason]), **WITH_LOGITS)
    assert_same(actual, plain(model, PROMPT, **copy.deepcopy(CALLS[reason]), **WITH_LOGITS), atol=0)
    assert reason in handle.last.reason
    said = [r for r in caplog.records if r.name == "kvkeep" and r.levelno == logging.WARNING]
    assert [reason in record.message for record in said] == [True]
    model.generate(PROMPT, max_new_tokens=1)
    assert handle.last.cached_tokens == 0


@contextlib.contextmanager
def replaced_forward(model):
    keys(model).forward = lambda x: -torch.nn.Linear.forward(keys(model), x)
    yield
    del keys(model).forward


@contextlib.contextmanager
def training(model):
    yield model.train()
    model.eval()


@contextlib.contextmanager
def accelerated(model, *hooks):
    for hook in hooks:
        add_hook_to_module(keys(model), hook, append=True)
    yield
    remove_hook_from_module(keys(model))
    del keys(model).forward


STATES = {
    "forward method": lambda m: accelerated(m, AlignDevicesHook("cpu"), ModelHook()),
    "BaseTorchDispatchMode": lambda _: BaseTorchDispatchMode(),
    "BaseTorchFunctionMode": lambda _: torch.overrides.BaseTorchFunctionMode(),
    "hook on model.layers.0": lambda m: keys(m).register_forward_hook(lambda _, __, out: -out),
    "hook on every module": lambda _: torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: None
    ),
    "was replaced": replaced_forward,
    "training mode": training,
}


@pytest.mark.parametrize("reason", STATES)
def test_a_model_that_no_key_describes_is_cached_again_afterwards(reason, store):
    model = tiny(attention_dropout=0.5)
    handle = kvkeep.attach(model, store)
    assert cached(model, handle) == 0
    with STATES[reason](model):
        model.generate(PROMPT, max_new_tokens=20)
    assert reason in handle.last.reason
    assert cached(model, handle) == 64


def test_what_only_chooses_devices_keeps_the_hits(store):
    model = tiny()
    handle = kvkeep.attach(model, store)
    assert cached(model, handle) == 0
    model.hf_device_map = {"model": 0, "lm_head": 1}
    with accelerated(model, AlignDevicesHook("cpu")), torch.device("cpu"):
        assert cached(model, handle) == 64


def t5():
    config = T5Config(vocab_size=256, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config).eval()


def bidirectional():
    model = tiny()
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    return model


MODELS = {
    "encoder-decoder": (t5, "not a decoder"),
    "declared bidirectional": (lambda: tiny(is_causal=False), "not causal"),
    "bidirectional": (bidirectional, "other KV when it resumes"),
    "scan that restarts from zero": (lambda: tiny("jamba"), "other KV when it resumes"),
    "the same, within rounding": (
        lambda: tiny("jamba", initializer_range=0.02).bfloat16(),
        "ignores its recurrent state",
    ),
    "state kept in modules": (
        lambda: tiny("recurrent_gemma", num_hidden_layers=3, lru_width=32),
        "other KV when it resumes",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_cannot_resume_from_a_prefix_runs_uncached(name, store):
    build, reason = MODELS[name]
    model = build()
    handle = kvkeep.attach(model, store)
    for _ in range(2):
        assert_same(model.generate(PROMPT, **WITH_LOGITS), plain(model, PROMPT, **WITH_LOGITS), 0)
    assert reason in handle.last.reason


def test_a_cache_that_counts_what_a_hit_would_not_restore_runs_uncached(store, monkeypatch):
    def counting(layer, keys, *rest, update=transformers.DynamicLayer.update, **_):
        layer.seen = getattr(layer, "seen", 0) + keys.shape[2]
        return update(layer, keys, *rest)

    monkeypatch.setattr(transformers.DynamicLayer, "update", counting)
    handle = kvkeep.attach(model := tiny(), store)
    model.generate(PROMPT, max_new_tokens=1)
    assert "more in a cache than its KV" in handle.last.reason


def test_sliding_windows_run_uncached_on_an_older_transformers(store, monkeypatch):
    model = tiny("mistral")
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    handle = kvkeep.attach(model, store)
    model.generate(PROMPT, max_new_tokens=1)
    assert "5.19 or later" in handle.last.reason


def test_a_window_that_only_the_cache_knows_of_limits_the_prompt(store):
    """As in a Mistral that was renamed to Llama."""
    model = tiny(sliding_window=80)
    handle = kvkeep.attach(model, store)
    assert [cached(model, handle) for _ in range(2)] == [0, 64]
    for longer in (text(130), text(140)):
        assert_same(model.generate(longer, **WITH_LOGITS), plain(model, longer, **WITH_LOGITS))
    assert "window that the model ignores" in handle.last.reason


ROPES = {
    "dynamic": {"factor": 4.0},
    "longrope": {
        "factor": 1.0,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "original_max_position_embeddings": 100,
    },
}


@pytest.mark.parametrize("rope", ROPES)
def test_rope_that_depends_on_the_length_is_cached_only_where_it_does_not(rope, store):
    parameters = {"rope_type": rope, "rope_theta": 100.0, **ROPES[rope]}
    model = tiny(max_position_embeddings=100, rope_parameters=parameters)
    handle = kvkeep.attach(model, store)
    assert [cached(model, handle) for _ in range(2)] == [0, 64]
    answer = model.generate(PROMPT, max_new_tokens=60)
    model.generate(answer, max_new_tokens=1)
    assert "RoPE" in handle.last.reason
    assert [cached(model, handle, answer[:, :90]) for _ in range(2)][1] == 80
