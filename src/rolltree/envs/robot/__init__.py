"""Robots in simulation."""
