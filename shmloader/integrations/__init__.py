"""Code for particular training frameworks.

`shmloader.torch`, `shmloader.transformers` and `shmloader.keras` are built of these modules. The
client itself uses only `hooks`.
"""
