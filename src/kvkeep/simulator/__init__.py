"""Replays request logs through the eviction policy, with no engine and no bytes."""
