"""Runs the graphs that torch.compile captures."""
