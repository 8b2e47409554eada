"""The rows of a range, whatever the file's format and wherever it lies."""
