"""Acceleration of tensor code: compilation, device-specific kernels, CUDA graphs and their verification."""
