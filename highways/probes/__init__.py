"""Measurements on any step function. Nothing here imports the rest of the package."""
