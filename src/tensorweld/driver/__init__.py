"""Runs the stages, from a program to an executable."""
