"""Generates the loop IR for a GPU."""
