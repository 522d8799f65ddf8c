"""Lowers the scratch memory that a plan needs, by reordering its steps and by running some again."""
