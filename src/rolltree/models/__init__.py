"""Loading, LoRA, the prefix tree and its attention, image features."""
