"""What `shmloader.torch`, `shmloader.transformers` and `shmloader.keras` are built of."""
