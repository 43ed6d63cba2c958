"""The datasets that are built from records: instructions, chats, preference pairs, prompts and token ids.

Each class only chooses a `Recipe` (see `jaxloader/text/`), which turns one record into ids and a loss mask.
`RecordDataset` then has `building.py` run that recipe over all records, and wraps the result in `Examples`.
"""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from jaxloader.arguments import INT32_MAX, choice, integer
from jaxloader.corpus.corpus import Corpus, store_with_documents
from jaxloader.corpus.manifest import KIND, MANIFEST_NAME
from jaxloader.datasets.building import RecordReader, encode_in_memory
from jaxloader.datasets.caching import encode_cached
from jaxloader.datasets.chunks import BuildReport, ChunkEncoder
from jaxloader.datasets.example_base import UnpackedDataset
from jaxloader.datasets.examples import BuildInfo, Examples
from jaxloader.datasets.indexing import examples_from_arrays, examples_from_documents
from jaxloader.records import field
from jaxloader.storage.files import HEAD_BYTES
from jaxloader.terminal import counted, warn
from jaxloader.text.chat_template import Variables
from jaxloader.text.chats import ChatRecipe
from jaxloader.text.fields import Fields
from jaxloader.text.instructions import InstructionRecipe, PlainTemplate
from jaxloader.text.messages import holds_messages
from jaxloader.text.pairs import AnyTemplate, choose_recipe
from jaxloader.text.recipe import LONE_RECORD, Recipe
from jaxloader.text.schemas import CHATS, INSTRUCTIONS, PAIRS, PROMPTS, SIDES, TOKENS
from jaxloader.text.tokenized import TokenizedRecipe

MAX_CONTEXT_LEN = 2**24


class RecordDataset(UnpackedDataset):
    """One padded row for each example that `recipe` makes of the records, or for each document of a corpus."""

    def __init__(
        self,
        records: RecordReader,
        recipe: Recipe,
        context_len: int,
        on_overflow: str,
        pad_id: int,
        cache_dir: object,
        workers: int | None,
    ) -> None:
        context_len = integer("context_len", context_len, 1, MAX_CONTEXT_LEN)
        pad_id = integer("pad_id", pad_id, 0, INT32_MAX)
        workers = None if workers is None else integer("workers", workers, 1)
        options = ["drop", "error"] if recipe.prompts_only else ["truncate", "drop", "error"]
        choice("on_overflow", on_overflow, options if recipe.tokenizer else [*options, "split"])

        if isinstance(records.given, Corpus):
            if recipe.tokenizer or recipe.fields.keep or records.skip_bad or cache_dir is not None:
                raise TypeError(
                    "A corpus is already tokenized and stored, and has its own columns. Pass it to "
                    "ExampleDataset, without keep, on_error or cache_dir."
                )
            store = store_with_documents(records.given, "ExampleDataset")
            examples = examples_from_documents(store, BuildInfo(recipe), context_len, on_overflow, pad_id)
            warnings = _describe_losses(examples, on_overflow)
        else:
            _refuse_corpus_folder(records)
            encoder = ChunkEncoder(recipe, context_len, on_overflow, records.skip_bad)
            if cache_dir is None:
                arrays, report = encode_in_memory(records, encoder, workers)
            else:
                arrays, report = encode_cached(records, encoder, workers, cache_dir)
            examples = examples_from_arrays(arrays, report, encoder, pad_id)
            warnings = _describe_skips(report) + _describe_losses(examples, on_overflow)
            warnings += recipe.warnings(report.notes)

        super().__init__(examples)
        if warnings:
            warn(" ".join(warnings))


class AlpacaDataset(RecordDataset):
    """A dataset of instructions and responses. The response and its end token are learned, and the prompt is not.

    `data[i]` is a `Batch` of one example, padded to `context_len`.

    Args:
        records: A path, glob, folder or URL, a list of those, or any iterable of records. A record is an `Alpaca`,
            or a mapping in the Alpaca, Dolly, or prompt and completion form.
        tokenizer: Anything that `load_tokenizer` takes.
        context_len: The length of a row.
        template: `"short"`, `"stanford"`, or a function from a record to the text of its prompt. The function gets
            the record's own keys, and the attributes `instruction` and `input`.
        on_overflow: What to do with an example that is longer than a row: `"truncate"`, `"drop"` or `"error"`.
        pad_id: The id that fills the inputs after the example.
        bos: Whether a start id comes first. None does what the tokenizer would do by itself.
        eos: Whether the end id follows the response. Turn it off to score multiple-choice answers.
        fields: Where the records hold each part, as in `{"prompt": "question", "response": "answer"}`. The parts
            are `prompt`, `input`, `response`, `system`, `messages`, `chosen`, `rejected` and `tools`. A path such as
            `"turns.0"` reaches into nested values.
        keep: Fields of the records, or paths into them, to keep as `columns`.
        on_error: `"raise"`, or `"skip"` to leave out bad records and count them in `stats.skipped`.
        cache_dir: A folder in which the dataset is built once, and from which it is read afterwards.
        workers: How many processes encode the records. The rows are the same for any number. None uses all cores
            for a large input, unless the template is a function or the tokenizer is an object of your own.

    >>> data = AlpacaDataset([{"instruction": "Greet.", "output": "Hi"}], "bytes", context_len=48)
    >>> row = data[0]
    >>> row.labels[row.loss_mask].tolist()
    [72, 105, 256]
    """

    def __init__(
        self,
        records: object,
        tokenizer: object,
        context_len: int,
        *,
        template: PlainTemplate = "short",
        on_overflow: str = "truncate",
        pad_id: int = 0,
        bos: bool | None = None,
        eos: bool = True,
        fields: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
    ) -> None:
        recipe = InstructionRecipe(tokenizer, Fields(INSTRUCTIONS, fields, keep), template, bos, eos)
        reader = RecordReader.of(records, on_error)
        super().__init__(reader, recipe, context_len, on_overflow, pad_id, cache_dir, workers)


class ChatDataset(RecordDataset):
    """A dataset of conversations. The assistant's turns, and the tokens that end them, are learned.

    `data[i]` is a `Batch` of one example, padded to `context_len`.

    Args:
        records: A path, glob, folder or URL, a list of those, or any iterable of records. A record holds `messages`,
            ShareGPT `conversations`, or the flat fields of `AlpacaDataset`, which make one exchange.
        tokenizer: Anything that `load_tokenizer` takes.
        context_len: The length of a row.
        template: None for the tokenizer's own chat template, `"chatml"`, Jinja text, or the `pathlib.Path` of a file
            with Jinja text.
        template_vars: Variables for the template, such as `enable_thinking`. `"date"` sets the date that it sees.
        learn: Which answers are learned. `"all"` gives one row for a chat and learns every answer in it, and
            `"last"` learns only the last. `"each"` gives one row for each answer: the prompt as the model sees it at
            inference, and then that answer. Use `"each"` if the template removes the reasoning of earlier turns.
        on_overflow, pad_id, fields, keep, on_error, cache_dir, workers: As in `AlpacaDataset`.

    >>> chat = [{"role": "user", "content": "Greet."}, {"role": "assistant", "content": "Hi"}]
    >>> template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    >>> row = ChatDataset([{"messages": chat}], "bytes", context_len=32, template=template)[0]
    >>> row.labels[row.loss_mask].tolist()
    [72, 105, 256]
    """

    def __init__(
        self,
        records: object,
        tokenizer: object,
        context_len: int,
        *,
        template: str | os.PathLike[str] | None = None,
        template_vars: Variables | None = None,
        on_overflow: str = "truncate",
        pad_id: int = 0,
        learn: str = "all",
        fields: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
    ) -> None:
        recipe = ChatRecipe(tokenizer, Fields(CHATS, fields, keep), template, template_vars, learn)
        reader = RecordReader.of(records, on_error)
        super().__init__(reader, recipe, context_len, on_overflow, pad_id, cache_dir, workers)


class PreferenceDataset(RecordDataset):
    """A dataset of chosen and rejected answers, for DPO or a reward model. Their shared prompt is not learned.

    `data[i]` is a `Pair` of two rows, each padded to `context_len`.

    Args:
        records: A path, glob, folder or URL, a list of those, or any iterable of records. A record holds `chosen`
            and `rejected`, each as text or as messages. Its prompt is in Alpaca fields, in `prompt` or `messages`,
            or is what both sides begin with.
        tokenizer: Anything that `load_tokenizer` takes.
        context_len: The length of a row.
        template: Any template of `AlpacaDataset` or `ChatDataset`. None means the tokenizer's chat template if the
            first record holds messages, and `"short"` otherwise.
        template_vars: Variables for a chat template.
        on_overflow: `"truncate"`, `"drop"` or `"error"`. If one side is too long, `"drop"` drops the whole pair.
        pad_id, bos, fields, keep, on_error, cache_dir, workers: As in `AlpacaDataset`.

    >>> record = {"prompt": "Greet.", "chosen": "Hi", "rejected": "No"}
    >>> chosen, rejected = PreferenceDataset([record], "bytes", context_len=48)[0]
    >>> rejected.labels[rejected.loss_mask].tolist()
    [78, 111, 256]
    """

    def __init__(
        self,
        records: object,
        tokenizer: object,
        context_len: int,
        *,
        template: AnyTemplate = None,
        template_vars: Variables | None = None,
        on_overflow: str = "truncate",
        pad_id: int = 0,
        bos: bool | None = None,
        fields: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
    ) -> None:
        reader = RecordReader.of(records, on_error)
        recipe = choose_recipe(
            reader.first, tokenizer, Fields(PAIRS, fields, keep), template, template_vars, bos
        )
        super().__init__(reader, recipe, context_len, on_overflow, pad_id, cache_dir, workers)


class PromptDataset(RecordDataset):
    """A dataset of prompts to generate from, for evaluation or reinforcement learning.

    `data[i]` is a `Prompts` of one row, padded on the left. With a chat template, its ids are those of
    `apply_chat_template(messages, add_generation_prompt=True)`. If a record ends with an answer, that is left out.

    Args:
        records: The records of any other fine-tuning dataset, with or without answers, or plain strings.
        tokenizer: Anything that `load_tokenizer` takes.
        context_len: The length of a row.
        template, template_vars: As in `PreferenceDataset`.
        on_overflow: `"error"` or `"drop"`. A prompt is never truncated, since that would change the question.
        pad_id, bos, fields, keep, on_error, cache_dir, workers: As in `AlpacaDataset`.

    >>> row = PromptDataset([{"prompt": "Hi"}], "bytes", context_len=4, template=lambda r: r.instruction)[0]
    >>> row.inputs.tolist(), row.mask.tolist(), row.positions.tolist()
    ([0, 0, 72, 105], [False, False, True, True], [0, 0, 0, 1])
    """

    def __init__(
        self,
        records: object,
        tokenizer: object,
        context_len: int,
        *,
        template: AnyTemplate = None,
        template_vars: Variables | None = None,
        on_overflow: str = "error",
        pad_id: int = 0,
        bos: bool | None = None,
        fields: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
    ) -> None:
        reader = RecordReader.of(records, on_error)
        recipe = choose_recipe(
            reader.first, tokenizer, Fields(PROMPTS, fields, keep), template, template_vars, bos
        )
        super().__init__(reader, recipe, context_len, on_overflow, pad_id, cache_dir, workers)


class ExampleDataset(RecordDataset):
    """A dataset of examples that are already tokenized, such as rollouts or the documents of a corpus.

    `data[i]` is a `Batch` of one example, padded to `context_len`.

    Args:
        records: A path, glob, folder or URL, a list of those, any iterable of records, or a `Corpus`, which gives a
            row for each document and is not copied. A record has `input_ids`, and may have unshifted `labels`, as in
            Hugging Face's libraries. A token is not learned if its label is -100 or a mask such as `loss_mask` is 0.
            Tokens whose `attention_mask` is 0 are left out. A packed record, with `seq_lengths` or `position_ids`,
            gives a row for each of its examples.
        context_len: The length of a row.
        on_overflow: `"truncate"`, `"drop"`, `"error"`, or `"split"`, which cuts a long example into pieces in which
            every token but the first is a label once.
        fields: The records' own names for the fields above, as in `{"input_ids": "tokens"}`.
        keep: Fields of the records to keep as `columns`. A field may hold an array of numbers, with an entry for
            each of the record's ids, for each label (one fewer), or for each learned label, in the same way for all
            records. In a batch it lines up with `labels`. An entry for an id describes that id, so the first is
            dropped. A model's outputs describe the next id, so pass `outputs[:-1]`.
        workers: How many processes read the records. None reads them in this process, which is usually fastest.
        pad_id, on_error, cache_dir: As in `AlpacaDataset`.

    >>> row = ExampleDataset([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}], context_len=3)[0]
    >>> row.inputs.tolist(), row.labels.tolist()
    ([5, 6, 0], [-100, 7, -100])
    """

    def __init__(
        self,
        records: object,
        context_len: int,
        *,
        on_overflow: str = "truncate",
        pad_id: int = 0,
        fields: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        workers: int | None = None,
    ) -> None:
        recipe = TokenizedRecipe(Fields(TOKENS, fields, keep))
        reader = RecordReader.of(records, on_error)
        super().__init__(reader, recipe, context_len, on_overflow, pad_id, cache_dir, workers)


def kind_of(record: object, fields: Mapping[str, str] | None) -> str:
    """Returns what a record holds: "pairs", "chats", "ids" or "instructions"."""
    named = set(fields or ())
    if named & {*TOKENS.public}:
        return "ids"
    found = Fields(INSTRUCTIONS, fields).of(record, LONE_RECORD)
    # A set of pairs may also hold an answer for plain training, which `fields` then names.
    if named & {*SIDES} or (any(map(found.has, SIDES)) and not named & {"response", "messages"}):
        return "pairs"
    if "messages" in named or found.has("messages") or holds_messages(found, ("prompt", "response")):
        return "chats"
    return "ids" if not fields and field(found.raw, "input_ids") is not None else "instructions"


def _refuse_corpus_folder(records: RecordReader) -> None:
    for file in records.files:
        if file.name == MANIFEST_NAME and KIND.encode() in file.file().read(0, HEAD_BYTES):
            raise TypeError("This is a corpus folder. Open it first: ExampleDataset(load_tokens(path), ...).")


def _describe_skips(report: BuildReport) -> list[str]:
    if not report.skipped:
        return []
    which = (
        f"The first {len(report.errors)} errors are"
        if report.skipped > len(report.errors)
        else "The errors are"
    )
    errors = "".join(f"\n  {error}" for error in report.errors)
    return [f"Of {counted(report.records, 'record')}, {report.skipped:,} skipped as bad. {which}:{errors}\n"]


def _describe_losses(examples: Examples, on_overflow: str) -> list[str]:
    """Returns sentences about the examples that were truncated or dropped, or that have nothing to learn."""
    counts, context_len = examples.record_counts, examples.context_len
    overflowed = counts.longest > context_len and on_overflow != "split"
    truncated = int((examples.example_stats["length"] > context_len).sum()) if overflowed else 0
    # For a corpus, finding these would read its whole mask, so that is left to `.stats`.
    useless = np.flatnonzero(examples.example_stats["nothing_to_learn"] if examples.from_records else [])
    losses = {
        f"truncated to context_len={context_len}": truncated,
        f"dropped as longer than context_len={context_len}": counts.dropped,
        "left with nothing to learn": len(useless),
    }
    if not any(losses.values()):
        return []
    total = counted(counts.records, "record" if examples.from_records else "document")
    if (made := len(examples) + counts.dropped) != counts.records - counts.skipped:
        total = f"{counted(made, 'example')} from {total}"
    sentences = [f"Of {total}, {', and '.join(f'{n:,} {what}' for what, n in losses.items() if n)}."]
    if overflowed:
        sentences.append(f"A context_len of {counts.longest} would hold them all.")
    if overflowed and not examples.from_records:
        sentences.append("With on_overflow='split', no token is lost.")
    if len(useless):
        sentences.append(f"The first with nothing to learn is {examples.spans(int(useless[0]))[0]}.")
    return [*sentences, "The dataset's .stats has these counts."]
