"""Each algorithm turns groups of episodes into targets, and gives the loss of a token."""
