"""The order of a run: which row comes at each position. It is integer arithmetic only, and reads no data."""
