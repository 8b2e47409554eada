"""The process that owns workers, blocks and slots, and never touches row data.

`core` makes the decisions, with no I/O and no clock. `loop` carries out its instructions.
"""
