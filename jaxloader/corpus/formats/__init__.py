"""The token formats. Each module's `open_shard` gives a shard, or None if the file is not its kind."""
