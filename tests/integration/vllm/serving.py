"""Real servers, and a real client."""

from typing import NamedTuple

import openai
import pytest

from benchmarks.vllm_server import Server

BLOCK = 128
TINY = "--skip-tokenizer-init --dtype float32 --max-model-len 2048 --kv-cache-memory-bytes 32M"


class Answer(NamedTuple):
    cached: int
    tokens: list[int]
    logprobs: list[float]

    def agrees_with(self, other):
        """Up to the rounding of another batch or another split of the prompt."""
        close = self.logprobs == pytest.approx(other.logprobs, abs=2e-3)
        return close and self.tokens == other.tokens


def serve(model, store, log, *options, launcher=("kvkeep", "run"), **variables):
    command = [*launcher, "vllm", "serve", model, *TINY.split(), *options]
    return Server(command, log, **{"KVKEEP_DIR": str(store), "KVKEEP_MEMORY": "256MiB"} | variables)


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def ask(server, prompt, tokens=8, model="model", rank=None, **extra):
    body = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    with client(server) as api:
        reply = api.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            logprobs=0,
            extra_body=body | extra,
            extra_headers={} if rank is None else {"X-data-parallel-rank": str(rank)},
        )
    choice, cached = reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens
    return Answer(cached, choice.token_ids, choice.logprobs.token_logprobs)


def ask_after_reset(server, prompt, **options):
    assert server.reset()
    return ask(server, prompt, **options)


def own_warm_answer(server, prompt, **options):
    """Computes a new prompt, and returns the answer from vLLM's own prefix cache."""
    cold, warm = ask(server, prompt, **options), ask(server, prompt, **options)
    assert cold.cached == 0 < warm.cached
    return warm
