"""The headline workload, and those that differ from it along one axis. All is plain data."""

from dataclasses import dataclass, replace

from benchmarks.report import sized

_SMALLEST_TIER = sized(256 << 20, 32 << 20)


@dataclass(frozen=True)
class Shape:
    """A model's KV on one rank."""

    layers: int
    heads: int
    width: int
    """The elements that one head holds for a token: K and V, or MLA's latent."""
    dtype: str = "bfloat16"
    window: int = 0
    """The tokens that every other layer attends to, if not all."""

    @property
    def head_bytes(self) -> int:
        return self.width * {"bfloat16": 2, "uint8": 1}[self.dtype]

    @property
    def token_bytes(self) -> int:
        return self.layers * self.heads * self.head_bytes


LLAMA = Shape(sized(32, 4), 8, 256)
SMALL = Shape(sized(30, 4), 3, 128)


@dataclass(frozen=True)
class Case:
    name: str = "Headline"
    shape: Shape = LLAMA
    tokens: int = sized(4096, 512)
    """In each process, which divides them among its requests."""
    block_tokens: int = 16
    requests: int = 1
    processes: int = 1
    beside_writes: bool = False
    """Whether each request is loaded alone, while another is being saved."""

    @property
    def bytes(self) -> int:
        return self.processes * self.tokens * self.shape.token_bytes

    @property
    def tier_bytes(self) -> int:
        """Too little for two rounds, so that a tier that is not emptied must evict."""
        return max(self.bytes * (5 if self.beside_writes else 3) // 2, _SMALLEST_TIER)

    def all_layers_full(self) -> "Case":
        return replace(self, shape=replace(self.shape, window=0))


HEADLINE = Case()
SHAPES = (
    Case("SmolLM2-135M", SMALL),
    Case("Llama-3-70B, one rank of 8", Shape(sized(80, 4), 1, 256)),
    Case("DeepSeek-V3's MLA", Shape(sized(61, 4), 1, 576)),
    Case("fp8", replace(LLAMA, dtype="uint8")),
    Case("Hybrid: gpt-oss-20b", Shape(sized(24, 4), 8, 128, window=128)),
)
SHORTEST = Case("64 tokens", tokens=64)
LONGEST = Case("131,072 tokens, one rank of 8", replace(LLAMA, heads=1), sized(131_072, 1024))
BLOCKS = (Case("Blocks of 1", block_tokens=1), Case("Blocks of 256", block_tokens=256))
MANY_REQUESTS = Case("16 requests of 256 tokens", requests=sized(16, 2))
WIDE = (
    *SHAPES,
    SHORTEST,
    Case("512 tokens", tokens=512),
    LONGEST,
    *BLOCKS,
    MANY_REQUESTS,
    Case("4 processes of 1,024 tokens", tokens=sized(1024, 256), processes=4),
)
_READS = sized(100, 4)
BESIDE_WRITES = Case("Beside writes", SMALL, 256 * _READS, requests=_READS, beside_writes=True)

# The states of kvkeep's tiers.
FULL, ROOM = "Full tiers, which must evict", "Tiers with room"
JUST_OPENED, NO_MEMORY = "A store that has just opened", "`memory=0`"
