"""Benchmarks of the trainer. Those of the kernels are in kernels/benchmarks/."""
