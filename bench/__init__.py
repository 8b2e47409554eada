"""Benchmarks of shmloader. Run one from the repository's root, as `python -m bench.speed`."""
