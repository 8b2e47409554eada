"""The `shmloader` command."""
