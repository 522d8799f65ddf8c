"""Turns collectives into exchanges of bytes, and the arithmetic around them into ordinary ops."""
