"""Which rows go into which batch. Saved states imply this order, so golden tests pin it."""
