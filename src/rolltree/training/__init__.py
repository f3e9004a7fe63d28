"""The update step, the algorithms, and checkpoints."""
