"""Compiles a `Spec` to sources, steps and a dataset, by requests to workers."""
