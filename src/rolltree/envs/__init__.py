"""Environments: the protocol, tools, and the built-in ones."""
