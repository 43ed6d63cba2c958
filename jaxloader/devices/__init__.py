"""Getting batches onto the devices: shardings, transfers, and the programs that widen rows there."""
