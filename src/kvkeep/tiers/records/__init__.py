"""The store's folder, and the databases and locks through which its processes share it."""
