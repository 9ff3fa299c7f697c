"""Everything that can change a KV byte, reduced to namespaces and keys."""
