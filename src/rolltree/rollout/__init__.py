"""The episode loop, its scheduling, and condensing."""
