"""Compiles the loops and branches that the user wrote in Python, working from bytecode.

`blocks` reads a function into basic blocks, `structure` finds its loops and live variables, and `assembly`
writes it out again so that it can stop at a block and be resumed there. Python still runs every instruction.
`frames` takes over at a loop or at a test that only the program can make, and has `loops` and `branches`
trace the blocks in question into regions of the graph.
"""
