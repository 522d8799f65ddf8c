"""Reads FX graphs of ATen ops, as AOTAutograd makes them."""
