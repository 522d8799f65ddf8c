"""Merges independent small ops of one kind into one op over contiguous memory."""
