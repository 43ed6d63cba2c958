"""The sections of tools/benchmark.py. Each module has a function `run(report, scratch)`."""
