"""Ready configs, and building a run from a config."""
