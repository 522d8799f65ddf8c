"""Gives every stored value a place: liveness, in-place updates and the arena."""
