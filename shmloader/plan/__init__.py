"""Which rows go into which batch: pure functions of the manifest, the settings and the position.

Saved states imply this order, so it is a stored format. Golden tests pin it.
"""
