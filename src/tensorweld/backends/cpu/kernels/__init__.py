"""Generates the loop IR for a CPU."""
