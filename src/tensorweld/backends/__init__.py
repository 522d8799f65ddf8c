"""Back ends: each turns an optimised graph into something callable."""
