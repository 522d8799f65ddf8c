"""Traces NumPy code into a graph."""
