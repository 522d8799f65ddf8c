"""Sorts: vector networks for keys that are numbers, and a merge sort for any other comparator."""
