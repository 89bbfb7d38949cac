"""Learning rules, the loop, and checkpoints."""
