"""The process that owns workers, blocks and slots, and never touches row data.

`core` decides, with no I/O and no clock; `loop` carries its instructions out.
"""
