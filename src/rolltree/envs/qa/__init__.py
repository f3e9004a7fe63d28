"""One question, one reply, one mark."""
