"""From tensors to memory, and the host program. Internal."""
