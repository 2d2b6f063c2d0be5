"""The block-sparse convolution: its operators, and its route to each device's kernels."""
