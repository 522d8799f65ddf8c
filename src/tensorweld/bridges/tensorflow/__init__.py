"""Runs TensorFlow functions: compiles clusters of their ops, and leaves the rest to TensorFlow."""
