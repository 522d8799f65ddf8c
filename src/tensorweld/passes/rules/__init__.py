"""The exact rewrites that `simplify` applies, grouped by the ops they match."""
