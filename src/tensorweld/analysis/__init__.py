"""Facts about a graph's integers: their ranges, and the trip counts of loops."""
