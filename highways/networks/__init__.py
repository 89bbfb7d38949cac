"""Drivers that run members through time and through depth, and networks built from them."""
