"""Readers that turn a user's program into a graph."""
