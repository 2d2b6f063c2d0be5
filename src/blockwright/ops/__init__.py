"""PyTorch operators: checks, dispatch and gradients."""
