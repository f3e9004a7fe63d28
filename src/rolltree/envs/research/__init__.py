"""Search, read, and answer."""
