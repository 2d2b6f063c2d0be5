"""Products of int8 weights with activations that are quantised on the fly, row by row."""
