"""What the processes share: sockets, messages, memory segments and the layout of their bytes."""
