"""The steps from a range of input to rows, and the users' code that they run."""
