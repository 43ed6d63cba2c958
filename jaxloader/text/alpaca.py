"""The `Alpaca` record, and the built-in templates that turn an instruction into a prompt."""

import dataclasses
import os

from jaxloader.records import RecordList, iter_file_records
from jaxloader.terminal import warn
from jaxloader.text.fields import Fields
from jaxloader.text.notes import NoteCounts, count_notes, format_notes
from jaxloader.text.schemas import INSTRUCTIONS

_STANFORD = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request.\n\n"
)


@dataclasses.dataclass(frozen=True)
class Alpaca:
    """One instruction record. Datasets accept it wherever they accept a dict.

    Args:
        instruction: the task, which becomes the prompt.
        response: the answer that the model learns.
        input: optional text that the instruction is about.

    >>> Alpaca("Translate into French.", "chat", input="cat").response
    'chat'
    """

    instruction: str
    response: str
    input: str = ""


def load_alpaca(path: str | os.PathLike[str]) -> list[Alpaca]:
    """Loads a file of instructions in the Alpaca, Dolly, or prompt-and-completion form.

    Args:
        path: anything that `load_records` accepts.

    Returns:
        A list of `Alpaca` records. It remembers each record's file and line, for error messages.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "data.jsonl")
    ...     _ = path.write_text('{"instruction": "Greet.", "output": "Hi"}')
    ...     load_alpaca(path)
    [Alpaca(instruction='Greet.', response='Hi', input='')]
    """
    fields, origins, notes = Fields(INSTRUCTIONS), [], NoteCounts()
    for raw, place in iter_file_records(path):
        record = fields.of(raw, place)
        origins.append(
            (Alpaca(record.text("prompt"), record.text("response"), record.text("input", False)), place)
        )
        count_notes(notes, record.notes(), place)
    if sentences := format_notes(notes):
        opening = (
            "load_alpaca keeps only the instruction, input and response. To use other fields, pass the file "
            "itself to a dataset."
        )
        warn(" ".join([opening, *sentences]))
    return RecordList((record for record, _ in origins), origins)


def alpaca_format(instruction: str, input: str = "") -> str:
    r"""Formats an instruction as `AlpacaDataset` does with its default template, "short".

    Args:
        instruction: the task.
        input: optional text that the instruction is about.

    Returns:
        The prompt, which ends where the response would start.

    >>> alpaca_format("Add.", "1 and 2")
    '### Instruction:\nAdd.\n\n### Input:\n1 and 2\n\n### Response:\n'
    """
    if input:
        return f"### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    return f"### Instruction:\n{instruction}\n\n### Response:\n"


def stanford_format(instruction: str, input: str = "") -> str:
    """Returns the prompt that Stanford's Alpaca models were trained on."""
    opening = _STANFORD.format(", paired with an input that provides further context" if input else "")
    return opening + alpaca_format(instruction, input).removesuffix("\n")


TEMPLATES = {"short": alpaca_format, "stanford": stanford_format}
