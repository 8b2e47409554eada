"""Where bytes come from: local and remote files, and the entries of the store."""
