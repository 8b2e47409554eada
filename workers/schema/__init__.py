"""Arrow columns in memory: their types, casts and filters."""
