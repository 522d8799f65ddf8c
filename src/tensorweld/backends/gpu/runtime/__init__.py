"""Loads and runs GPU programs, through CUDA's or OpenCL's driver."""
