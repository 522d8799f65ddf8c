"""Composite ops, each written once in the IR's primitives."""
