"""The rule, its members, their initialisers and their activations."""
