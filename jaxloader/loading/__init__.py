"""The loader and its iterator.

A step takes this path:

1. `StepReader` (step_reader.py) asks the `Plan` which rows the step draws, and reads them into host memory.
   `host_batch` and `to_grain` end here.
2. `Delivery.send` (delivery.py) transfers them to the devices.
3. `launch` (delivery.py) finishes the batch there. It is the only part that runs a program, and it always runs on
   the caller's thread. `DataLoader.batch` does these three parts in turn.

`LoaderIterator` (iterator.py) does the first two parts ahead of time, in jobs of many steps. `Feed` (feed.py) decides
how long a job is, `Pipeline` (pipeline.py) does a job's work, and `ThreadPool` (prefetch.py) provides the threads.
"""
