"""A short request log."""

import json

# With room for three blocks, LRU restores 0, 2, 0 and 1 of them; the last block is not whole.
IDS = [[1, 2, 3], [1, 2, 4], [5, 6, 7], [1, 2, 8]]
LINES = [json.dumps({"input_length": 1100, "hash_ids": ids}) for ids in IDS]
