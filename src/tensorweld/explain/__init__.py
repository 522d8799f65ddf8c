"""Reports what a compiled program does: its kernels, their measured times and its memory."""
