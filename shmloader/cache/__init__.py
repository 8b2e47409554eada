"""Work that is done once: its keys, and the store that keeps it within a size."""
