"""The limits on a record. docs/reference/records.md lists them."""

MAX_CHARACTERS = 64_000_000
"""The length of one record as it is saved, and of the blank space between two records."""
MAX_DEPTH = 100
"""The nesting of objects and lists, including the record itself."""
MAX_DIGITS = 4_300
"""The length of a JSON number. This is Python's own limit for integers."""
MAX_BLANK_ROWS = 2**20
"""The number of consecutive blank rows. A spreadsheet that saves all its empty rows has fewer."""
MAX_EXPANSION = 200
"""The compression ratio of a file that is loaded into memory and expands to more than `MAX_CHARACTERS`."""

TOO_LARGE = f"the record is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into several"
TOO_BLANK = f"the file has more than {MAX_CHARACTERS:,} characters without a record. Remove them"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it"
TOO_MANY_DIGITS = f"a number has more digits than the limit of {MAX_DIGITS:,}. Put it in quotes, as text"
