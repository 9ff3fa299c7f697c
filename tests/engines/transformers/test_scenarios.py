import contextlib
from typing import ClassVar

import pytest
import torch
import transformers

import kvkeep
from tests.engines.scenarios import WholeEngineScenarios
from tests.engines.transformers.models import WITH_LOGITS, assert_same, plain, text, tiny

FIRST_TOKEN = WITH_LOGITS | {"max_new_tokens": 1}


class Engine:
    def __init__(self, kind):
        self.model, self.store = tiny(kind), kvkeep.Store()
        self._handle = kvkeep.attach(self.model, self.store)

    def hit(self, prompt):
        tokens = torch.tensor([prompt])
        actual = self.model.generate(tokens, **FIRST_TOKEN)
        assert_same(actual, plain(self.model, tokens, **FIRST_TOKEN))
        return self._handle.last.cached_tokens

    def close(self):
        self.store.close()


class TestTransformers(WholeEngineScenarios):
    hybrids: ClassVar = {"window": "gemma3_text", "state": "lfm2"}

    @pytest.fixture
    def start(self):
        with contextlib.ExitStack() as stack:
            yield lambda kind="llama": stack.enter_context(contextlib.closing(Engine(kind)))


def test_the_same_placeholders_with_another_image_never_hit(store):
    vision = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny().config, image_token_index=1
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    handle, tokens = kvkeep.attach(model, store), text(70).index_fill(1, torch.arange(4), 1)
    for pixels in (torch.zeros(1, 3, 8, 8), torch.ones(1, 3, 8, 8)):
        actual = model.generate(tokens, pixel_values=pixels, **FIRST_TOKEN)
        assert_same(actual, plain(model, tokens, pixel_values=pixels, **FIRST_TOKEN), atol=0)
        assert handle.last.reason
