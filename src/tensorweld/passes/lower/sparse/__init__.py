"""Products with constant weights that are mostly zeros."""
