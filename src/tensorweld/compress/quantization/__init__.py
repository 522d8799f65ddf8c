"""Quantization. The result is a graph of ordinary ops, whose integer products the compiler recognises."""
