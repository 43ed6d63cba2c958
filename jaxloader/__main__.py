"""`python -m jaxloader`, the same as the `jaxloader` command."""

import sys

from jaxloader.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
