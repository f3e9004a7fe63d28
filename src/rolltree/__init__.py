"""Post-train agents on exactly the tokens they saw."""
