"""The record of what a model saw and did, and its store."""
