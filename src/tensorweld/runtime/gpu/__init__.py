"""Runs a GPU program: one host runtime over two thin drivers."""
