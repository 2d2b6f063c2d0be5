"""A model as a graph of operators: its passes, its text form and the `.bwx` file."""
