"""What is in the key of a live model: its weights, its settings and its code."""
