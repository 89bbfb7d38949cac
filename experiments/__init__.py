"""The studies. Each is one file, run as `python -m experiments.NAME`."""
