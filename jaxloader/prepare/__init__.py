"""Preparing data: tokenizing text into a corpus, and converting, inspecting and verifying token files.

`tokenize` (tokenization.py) lists its inputs (inputs.py) and cuts them into tasks (reading.py). Workers
(workers.py, ray_cluster.py) encode each task (tasks.py), and pipeline.py collects the results in order. They
are written as shards (writing.py), or joined in memory (in_memory.py).
"""
