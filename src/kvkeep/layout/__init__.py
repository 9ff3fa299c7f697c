"""An engine's tensors as layer groups and runs of bytes."""
