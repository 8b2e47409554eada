"""What runs in a worker process. This folder is installed as `shmloader.workers`."""
