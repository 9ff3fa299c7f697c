"""The memory tier, and the host memory that entries pass through."""
