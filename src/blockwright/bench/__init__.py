"""Measuring the kernels against the machine's limits and against other libraries."""
