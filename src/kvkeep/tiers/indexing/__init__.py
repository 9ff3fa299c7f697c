"""Which entries a local tier holds, where, and which go first."""
