"""Copies between an engine's blocks and flat entries."""
