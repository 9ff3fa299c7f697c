"""`attach`, and the handle that it returns."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

from torch import nn
from transformers import GenerationMixin

from kvkeep.cache.cache import Cache
from kvkeep.engines.transformers.arguments import Arguments
from kvkeep.engines.transformers.call import Call
from kvkeep.engines.transformers.keeper import Keeper
from kvkeep.engines.transformers.prompts import BLOCK_TOKENS
from kvkeep.engines.transformers.reuse import Reuse, UncacheableError
from kvkeep.identity.chain import Chain, Tokens
from kvkeep.settings import Settings
from kvkeep.store import Store

log = logging.getLogger("kvkeep")

_default_stores: dict[Settings, Store] = {}


def attach(model: nn.Module, store: Store | None = None) -> "Attachment":
    """Makes `model.generate`, and pipelines that call it, reuse stored KV and save new KV.

    `model` is a Transformers model, or a wrapper of one such as a `PeftModel`. Attaching it again
    replaces the earlier attachment.
    """
    if not isinstance(store, Store | None):
        raise TypeError(f"store must be a kvkeep.Store, not {type(store).__name__}")
    generator = _generator_in(model)
    if generator is None:
        raise TypeError(
            f"a {type(model).__name__} cannot generate: attach a model from "
            "AutoModelForCausalLM, or a pipeline's `.model`"
        )
    attachment = Attachment(generator, store or _default_store())
    attachment._prepare()
    return attachment


def _default_store() -> Store:
    """One for the process, so that a model which is dropped while attached leaves nothing open."""
    settings = Settings.resolve()
    if settings not in _default_stores or _default_stores[settings].closed:
        _default_stores[settings] = Store()
    return _default_stores[settings]


def _generator_in(model: object) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, GenerationMixin)), None)


class Attachment:
    def __init__(self, model: Any, store: Store) -> None:
        self.last: Reuse | None = None
        """What the latest call reused. It is set before that call's first token."""
        self.store, self._model = store, model
        self._keeper = Keeper(model, self.store)
        self._reasons: set[str] = set()
        self._drafts: WeakSet[Attachment] = WeakSet()
        """Those that this one made. Their models keep them alive."""

        if isinstance(model.generate, _Generate):
            model.generate.attachment.detach()
        self._shadowed = vars(model).get("generate")
        self._attached = not self.store.settings.disable
        self._generate = model.generate = _Generate(self, model.generate)

    def lookup(self, tokens: Tokens) -> int:
        """The leading tokens of one prompt that are stored for the model as it is now."""
        return self._kept().lookup(Chain.from_tokens(tokens, BLOCK_TOKENS))

    def pin(self, tokens: Tokens) -> int:
        """Keeps a prefix, now or once it is computed. Returns its tokens that are stored."""
        return self._kept().pin(Chain.from_tokens(tokens, BLOCK_TOKENS))

    def unpin(self, tokens: Tokens) -> bool:
        """Says whether exactly this prefix was pinned."""
        return self._kept().unpin(Chain.from_tokens(tokens, BLOCK_TOKENS))

    def detach(self) -> None:
        """Gives the model its own `generate` back, once pending saves have read their KV."""
        self._attached = False
        if vars(self._model).get("generate") is self._generate:
            del self._model.generate
            if self._shadowed:
                self._model.generate = self._shadowed
        for draft in list(self._drafts):
            draft.detach()
        self._keeper.await_saves()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _kept(self) -> Cache:
        self._keeper.await_saves()
        try:
            return self._keeper.bind().kept
        except UncacheableError as reason:
            raise ValueError(f"this model is not cached: {reason}") from None

    def _call(
        self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._attached:
            arguments = Arguments(args, kwargs, self._model.generation_config)
            self._attach_draft(arguments.draft_model)
            return Call(self._keeper, self._report, arguments).run(generate)
        self.last = Reuse(reason="kvkeep is turned off")
        return generate(*args, **kwargs)

    def _prepare(self) -> None:
        """Hashing and probing now spares the first call, which will give any reason itself."""
        if self._attached:
            with suppress(UncacheableError):
                self._keeper.bind()

    def _attach_draft(self, model: object) -> None:
        draft = _generator_in(model)
        if draft is not None and not isinstance(draft.generate, _Generate):
            self._drafts.add(Attachment(draft, self.store))

    def _report(self, reuse: Reuse) -> None:
        self.last = reuse
        if reuse.reason and reuse.reason not in self._reasons:
            self._reasons.add(reuse.reason)
            log.warning("kvkeep: generating without the cache: %s", reuse.reason)


class _Generate:
    """Stands in for one model's `generate`."""

    def __init__(self, attachment: Attachment, generate: Callable[..., Any]) -> None:
        self.attachment, self.__wrapped__, self.__doc__ = attachment, generate, generate.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.attachment._call(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy or a pickle of the model gets the plain method."""
        return self.__wrapped__.__reduce__()
