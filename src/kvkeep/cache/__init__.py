"""Lookup, load and save: the only code that knows the whole way of the data."""
