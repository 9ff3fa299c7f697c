"""Reads request logs: JSON Lines of Mooncake's block ids, or of OpenAI-style requests."""

import gzip
import json
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from kvkeep.simulator.replay import Trace

Tokenize = Callable[[dict[str, Any]], Sequence[int]]

_MOONCAKE_BLOCK, _ENGINE_BLOCK = 512, 16  # tokens
_UNIX_SECONDS = range(10**9, 10**10)  # any other number counts milliseconds, as Mooncake's do


def lines_of(data: bytes) -> list[bytes]:
    """As UTF-8, also if the file is gzipped, or UTF-16 from PowerShell. Raises ValueError."""
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"its gzip is damaged: {error}") from None
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    return data.splitlines()


def read_log(lines: Iterable[bytes], tokenize: Tokenize, block_tokens: int | None = None) -> Trace:
    """Raises ValueError, naming the first line that cannot be used."""
    keys: dict[tuple[int, Hashable], int] = {}
    requests, times, prompt_tokens, hashed = [], [], 0, None
    for number, line in enumerate(lines, 1):
        try:
            if (request := _parse(line)) is None:
                continue
            hashed = "hash_ids" in request if hashed is None else hashed
            block_tokens = block_tokens or (_MOONCAKE_BLOCK if hashed else _ENGINE_BLOCK)
            if hashed:
                length, blocks = _hashed_blocks(request, block_tokens)
            elif "hash_ids" in request:
                raise ValueError("it has hash_ids, but the lines before it have none")
            else:
                length, blocks = _token_blocks(_ids(request) or tokenize(request), block_tokens)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        # A block's key stands for all that precedes it, and models and tenants share nothing.
        owner = str(request.get("model")), str(request.get("cache_salt"))
        key = keys.setdefault((-1, owner), len(keys))
        requests.append([key := keys.setdefault((key, block), len(keys)) for block in blocks])
        prompt_tokens += length
        times += _time_of(request)
    if not (requests and block_tokens):
        raise ValueError("it holds no requests")
    seconds = max(times) - min(times) if len(times) == len(requests) else 0
    return Trace(requests, block_tokens, prompt_tokens, seconds)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        request = json.loads(text)
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text: save the log as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(request, dict):
        raise ValueError("not a JSON object: write one request a line")
    body = request.get("body")  # as in the files of OpenAI's batch API
    return request | body if isinstance(body, dict) else request


def _time_of(request: dict[str, Any]) -> list[float]:
    """In seconds, if the request has a usable one."""
    stamp = request.get("timestamp")
    if isinstance(stamp, int | float) and 0 <= stamp < 10**13:
        return [stamp if int(stamp) in _UNIX_SECONDS else stamp / 1000]
    with suppress(ValueError, OverflowError):
        return [datetime.fromisoformat(str(stamp)).timestamp()]
    return []


def _ids(request: dict[str, Any]) -> list[int]:
    """The prompt, if it is tokens already."""
    prompt = request.get("prompt")
    return prompt if isinstance(prompt, list) and set(map(type, prompt)) == {int} else []


def _hashed_blocks(request: dict[str, Any], block_tokens: int) -> tuple[int, Sequence[Hashable]]:
    ids, length = request.get("hash_ids"), request.get("input_length")
    if not isinstance(ids, list) or not {int, str}.issuperset(map(type, ids)):
        raise ValueError("hash_ids must be a list of block ids")
    if type(length) not in (int, float) or length is None or not 0 <= length < 2**32 or length % 1:
        raise ValueError(f"input_length must be a number of tokens, not {json.dumps(length)}")
    if abs(len(ids) - length / block_tokens) > 1:
        raise ValueError(
            f"{len(ids)} hash_ids do not make {length} tokens in blocks of {block_tokens}: "
            "give the log's own size as --block-tokens"
        )
    return int(length), ids[: int(length) // block_tokens]


def _token_blocks(tokens: Sequence[int], block_tokens: int) -> tuple[int, Sequence[Hashable]]:
    starts = range(0, len(tokens) - block_tokens + 1, block_tokens)
    return len(tokens), [hash(tuple(tokens[start : start + block_tokens])) for start in starts]
