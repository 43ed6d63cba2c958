"""The data loader: reading the rows of each step, prefetching them, and saving and restoring the position."""
