"""From indices to rows."""
