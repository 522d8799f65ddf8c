"""The disk cache of compiled programs. docs/cache.md describes it.

A program that is found here is loaded without importing the parser, the passes or the planner.
"""
