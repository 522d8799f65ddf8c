"""The CPU back end, on LLVM."""
