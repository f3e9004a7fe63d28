"""From demonstrations to a model that speaks in action tokens, and from that model to actions."""
