"""From the user's program to linalg on tensors. Internal."""
