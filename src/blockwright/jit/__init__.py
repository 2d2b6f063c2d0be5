"""The IR builder, targets, compiling and caching, threads and listings."""
