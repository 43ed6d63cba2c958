"""Lists, reads and writes files, on a disk, on a mount or behind a URL."""
