"""The work behind `kvkeep generate` and `kvkeep warm`, which only use the adapter."""
