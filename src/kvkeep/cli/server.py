"""A vLLM or SGLang server, as `warm` asks it to compute prompts."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

_LONGEST_PREFILL = 3600  # seconds


class Server:
    """Raises OSError if it cannot be reached, and ValueError if it refuses."""

    def __init__(self, url: str, api_key: str | None, model: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"{url!r} is not a server: write one like http://localhost:8000")
        self._url, self._api_key = f"{url.rstrip('/').removesuffix('/v1')}/v1", api_key
        # The store knows a model by its path, and the API by its --served-model-name.
        with self._reply("models") as reply:
            names = [card["id"] for card in reply["data"]]
            aliases = [card["id"] for card in reply["data"] if card.get("root") == model]
        if model not in names and not aliases:
            raise ValueError(f"it has no model {model!r}, but {', '.join(map(repr, names))}")
        self._name = model if model in names else aliases[0]

    def compute(self, request: dict[str, Any]) -> int:
        """Returns the prompt's tokens."""
        route = "completions" if "prompt" in request else "chat/completions"
        with self._reply(route, request | {"model": self._name, "max_tokens": 1}) as reply:
            return int(reply["usage"]["prompt_tokens"])

    @contextmanager
    def _reply(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        address, data = f"{self._url}/{route}", json.dumps(body).encode() if body else None
        request = urllib.request.Request(address, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with urllib.request.urlopen(request, timeout=_LONGEST_PREFILL) as reply:
                yield json.load(reply)
        except urllib.error.HTTPError as error:
            raise ValueError(f"{error}: {error.read(500).decode(errors='replace')}") from None
        except (HTTPException, json.JSONDecodeError, LookupError, TypeError):
            raise ValueError(f"{address} does not answer as OpenAI's API does") from None
