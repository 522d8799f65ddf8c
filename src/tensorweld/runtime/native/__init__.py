"""The parts of the runtime that must be machine code, written as LLVM IR and compiled on first use."""
