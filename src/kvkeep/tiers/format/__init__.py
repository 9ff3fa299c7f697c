"""An entry outside memory: its trailer, checksums, encryption and compression."""
