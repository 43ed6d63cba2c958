"""The examples in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def examples(page):
    """The language and code of each block that is meant to run."""
    fenced = re.findall(r"^```([^\n]*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in fenced if language in ("python", "sh")]
