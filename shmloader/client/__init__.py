"""What runs in the trainer. It starts no thread, and imports JAX or torch only if asked to."""
