"""Named sparsity patterns."""
