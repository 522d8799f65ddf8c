"""The disk cache of compiled programs. docs/cache.md describes it.

A program that is found here is loaded without importing the parser, the passes, the planner or even the ops,
which alone would be a quarter of the time to import the package. Hence the imports inside functions.
"""
