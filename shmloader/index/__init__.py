"""From a `Spec` to manifests, by requests to workers. The client and the commands share it."""
