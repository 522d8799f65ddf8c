"""Rewrites dots, convolutions, windows and sorts into the few forms that kernels are generated for."""
