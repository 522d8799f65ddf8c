"""Builds a program ahead of time: an object file, its C header, and what helps to use them."""
