"""What runs in the trainer's process. `client` is the way in."""
