"""Reads and writes token files. `Corpus` is the public class, and `Store` is what datasets read through."""
