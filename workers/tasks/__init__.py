"""What a worker can be told to do: answer a request, decode blocks, or assemble batches."""
