"""The CUDA and OpenCL back ends."""
