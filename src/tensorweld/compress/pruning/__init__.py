"""Pruning: removing whole channels from a program's layers, or setting some of their weights to zero."""
