"""Turns the loop IR into LLVM IR, and that into machine code."""
