"""Which rows go into which batch: pure functions of the row ranges, the settings and the position.

Saved states imply these orders, so they are stored formats, which golden tests pin. Start with
`sampler.py`.
"""
