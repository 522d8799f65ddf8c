"""Decides what is recomputed, what is staged in cache and what is stored, and in which tiles."""
