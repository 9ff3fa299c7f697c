"""SGLang's own page keys, so that commands can name its pages without SGLang at hand."""

import hashlib

from kvkeep.identity.chain import Chain, Salt, Tokens, token_ids


def sglang_chain(tokens: Tokens, page_tokens: int, salt: Salt = None) -> Chain:
    """For a request with no adapter or image, to a server with no draft model."""
    ids, previous, keys = token_ids(tokens), b"", []
    if salt is not None:
        raw = salt.encode() if isinstance(salt, str) else salt
        seed = b"sglang-cache-namespace-v1\0\1" + len(raw).to_bytes(8, "little") + raw
        previous = hashlib.sha256(seed).digest()
    for stop in range(page_tokens, len(ids) + 1, page_tokens):
        previous = hashlib.sha256(previous + ids[stop - page_tokens : stop].tobytes()).digest()
        keys.append(previous.hex().encode())
    return Chain.from_keys(keys, page_tokens)
