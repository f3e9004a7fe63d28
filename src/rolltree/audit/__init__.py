"""What the model would see in an environment, and what is wrong with it."""
