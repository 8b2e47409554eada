"""Which files a source means."""
