"""From text to a corpus, and from one token format to another."""
