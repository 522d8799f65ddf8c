"""A generator for each pattern of nest."""
