"""Token files as one lazy sequence."""
