"""Fourier transforms of any length, in O(n log n) time and O(log n) ops."""
