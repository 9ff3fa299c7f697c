"""Where entries are kept. Nothing here knows of tensors or engines: only keys and bytes."""
