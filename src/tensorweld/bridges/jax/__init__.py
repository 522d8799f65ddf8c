"""Runs JAX functions: traces them, and passes arrays in and out without copying."""
