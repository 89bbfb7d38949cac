"""PyTorch, Flax and linen: their weights, their states and their drivers."""
