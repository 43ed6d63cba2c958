"""Which index stands where in a stream: integer arithmetic, and nothing else."""
