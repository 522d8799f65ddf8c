"""The loop IR of GPU kernels: the code of one thread, in a grid of blocks."""
