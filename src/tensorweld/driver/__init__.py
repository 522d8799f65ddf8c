"""Takes a program to an executable.

`loading` reads a Source. `dispatch` keeps its code for each kind of call, and asks `compile` for what it
lacks. That applies the options and runs a back end, unless `cache` has the code on disk.
"""
