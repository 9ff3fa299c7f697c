"""Counters and reasons. Everything may write to this package, and it imports nothing above it."""
