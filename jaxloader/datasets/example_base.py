"""The methods that all fine-tuning datasets share, whether they are built from records, concatenated or packed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sized
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxloader.arguments import as_numpy
from jaxloader.corpus.columns import Columns, add_columns, check_column_name, concat_columns, readers_of
from jaxloader.corpus.corpus import selected_indices
from jaxloader.corpus.store import join_selections
from jaxloader.datasets.base import RowDataset, Source, source_of
from jaxloader.datasets.examples import Examples, RecordCounts, Stats
from jaxloader.datasets.token_columns import TokenColumn, is_array
from jaxloader.datasets.tokenizer_mismatch import tokenizer_mismatch
from jaxloader.errors import DataError
from jaxloader.terminal import warn


class ExampleSource(Source, Protocol):
    """A source whose rows are made of examples: `Examples` itself, or `PackedRows`."""

    @property
    def examples(self) -> Examples: ...

    @property
    def stats(self) -> Stats: ...

    def select(self, indices: np.ndarray) -> ExampleSource:
        """Returns a source of these rows."""


class FineTuningDataset(RowDataset):
    """A dataset whose rows are made of examples, one or several to a row."""

    _source: ExampleSource

    def __init__(self, source: ExampleSource) -> None:
        super().__init__(source)
        self.context_len, self.pad_id = source.examples.context_len, source.examples.pad_id

    @property
    def stats(self) -> Stats:
        """Counts of the records, examples and tokens, including what was truncated, dropped or skipped.

        >>> from jaxloader import ExampleDataset
        >>> stats = ExampleDataset([{"input_ids": [5, 6, 7]}], context_len=4).stats
        >>> stats.examples, stats.tokens, stats.fill
        (1, 2, 0.5)
        """
        return self._source.stats

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids at which to stop generating. They do not depend on the records.

        With a chat template, these are the tokenizer's end id, the end ids in its `generation_config.json`, and
        the tokens with which the template ends an answer or a tool call.

        >>> from jaxloader import AlpacaDataset
        >>> AlpacaDataset([{"instruction": "Greet.", "output": "Hi"}], "bytes", context_len=48).stop_ids
        (256,)
        """
        builds = self._source.examples.builds
        return tuple(dict.fromkeys(stop_id for build in builds for stop_id in build.recipe.stop_ids()))

    def prompt(self, record: object) -> list[int]:
        """Encodes a record as a prompt for generation, with this dataset's template and tokenizer.

        With a chat template, the ids are those of `apply_chat_template(messages, add_generation_prompt=True)`.

        Args:
            record: A record in any form that the dataset takes, or the text of a question. It needs no answer.
                If it ends with one, that answer is left out.

        Returns:
            The ids that come before the answer.

        >>> from jaxloader import AlpacaDataset
        >>> records = [{"instruction": "Greet.", "output": "Hi"}]
        >>> data = AlpacaDataset(records, "bytes", 48, template=lambda record: f"Q: {record.instruction} A:")
        >>> bytes(data.prompt("Why?"))
        b'Q: Why? A:'
        """
        recipes = [build.recipe for build in self._source.examples.builds]
        if len({(type(recipe), recipe.template_name) for recipe in recipes}) > 1:
            raise ValueError(
                "This dataset concatenates datasets with several templates. Call prompt on the one that you mean."
            )
        return recipes[0].prompt(record)

    def select(self, rows: ArrayLike) -> Self:
        """Makes a dataset of some of the rows, with their columns. Unless it is packed, no ids are copied.

        Args:
            rows: A boolean mask, or indices in any order. Repeat an index to up-sample that row.

        Returns:
            A dataset of the same type.

        >>> from jaxloader import ExampleDataset
        >>> data = ExampleDataset([{"input_ids": [n, n]} for n in range(3)], context_len=1)
        >>> [row.inputs.tolist() for row in data.select([2, 0, 2])]
        [[2], [0], [2]]
        """
        return self._with_source(self._source.select(selected_indices(rows, len(self), "rows")))

    def _with_source(self, source: ExampleSource) -> Self:
        other = copy.copy(self)
        other._source = source
        return other

    def __repr__(self) -> str:
        stats, examples = self.stats, self._source.examples
        parts = [f"{stats.rows:,} rows of {self.context_len}"]
        if stats.examples != stats.rows:
            parts.append(f"{stats.examples:,} examples")
        parts.append(f"{stats.fill:.1%} full")
        if examples.kind == "prompts":
            parts.append(f"{stats.tokens:,} tokens")
        else:
            parts.append(f"{stats.learned_tokens:,} of {stats.tokens:,} tokens learned")
        counts = {
            "truncated": stats.truncated,
            "dropped": stats.dropped,
            "skipped": stats.skipped,
            "with nothing to learn": stats.nothing_to_learn,
        }
        parts += [f"{count:,} {name}" for name, count in counts.items() if count]
        parts += [f"tokenizer={encoder.name!r}" for encoder in examples.encoders[:1]]
        return f"{type(self).__name__}({', '.join(parts)})"


class UnpackedDataset(FineTuningDataset):
    """A dataset with one row for each example."""

    _source: Examples

    @property
    def lengths(self) -> np.ndarray:
        """How many inputs of each row are not padding, as a read-only `int32` array.

        It holds the values of the loader's column `"length"`. For a pair, that counts both sides.

        >>> from jaxloader import ExampleDataset
        >>> ExampleDataset([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], context_len=4).lengths.tolist()
        [2, 1]
        """
        return self._source.lengths

    @property
    def columns(self) -> Mapping[str, Any]:
        """The columns from `keep=` and `with_columns`, by name.

        A column with one value for each example is a read-only array. In a column with a value for each token,
        `column[i]` is an array with an entry for each label of example `i`.

        >>> from jaxloader import ExampleDataset
        >>> record = {"input_ids": [5, 6, 7], "reward": 1.0, "weight": [0.0, 0.5, 2.0]}
        >>> columns = ExampleDataset([record], context_len=4, keep=["reward", "weight"]).columns
        >>> columns["reward"].tolist(), columns["weight"][0].tolist()
        ([1.0], [0.5, 2.0])
        """
        return self._source.columns

    def with_columns(self, /, **columns: Any) -> Self:
        """Adds columns, or replaces those of the same names. `DataLoader(columns=...)` puts them into batches.

        Args:
            **columns: For each name, one value for each row: a number, a boolean, a string, or an array of numbers.
                The first axis of such an array has an entry for each token of the example (`lengths[i] + 1`), for
                each label (`lengths[i]`), or for each learned label, in the same way for all examples. An entry
                for a token describes that token, so the first is dropped. Pairs and prompts take no arrays.

        Returns:
            A new dataset that shares this one's ids.

        >>> from jaxloader import DataLoader, ExampleDataset
        >>> data = ExampleDataset([{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}], context_len=3)
        >>> data = data.with_columns(reward=[1.0], logps=[[-0.5]])
        >>> DataLoader(data, 1, columns=["logps"]).batch(0).columns["logps"].tolist()
        [[0.0, -0.5, 0.0]]
        """
        examples = self._source
        per_token = {name: self._token_column(name, v) for name, v in columns.items() if _holds_arrays(v)}
        per_example = {name: values for name, values in columns.items() if name not in per_token}
        first, *others = examples.sides
        readers = readers_of(add_columns(first.columns, len(self), per_example))
        first = first.with_columns(
            Columns({name: readers[name] for name in readers if name not in per_token})
        )
        unchanged = {name: column for name, column in examples.token_columns.items() if name not in columns}
        return self._with_source(
            dataclasses.replace(examples, sides=(first, *others), token_columns=unchanged | per_token)
        )

    def _token_column(self, name: str, values: Any) -> TokenColumn:
        check_column_name(name)
        if (kind := self._source.kind) != "examples":
            raise ValueError(
                f"The column {name!r} holds arrays, but a dataset of {kind} takes only one number, boolean or "
                "string for each row. For a value for each token, put the sequences into an ExampleDataset."
            )
        if len(values) != len(self):
            raise ValueError(
                f"The column {name!r} has {len(values):,} arrays, but it needs {len(self):,}: one for each "
                "example, after any were dropped."
            )
        if hasattr(values, "to_pylist"):  # Iterating over an Arrow column would give Arrow's scalars.
            values = values.to_pylist()
        elif getattr(values, "ndim", 0) > 1 and not isinstance(values, np.ndarray):
            values = as_numpy(values)  # One transfer, if it is on a device.
        return TokenColumn.from_arrays(name, values, self._source.learned_flags())


def _holds_arrays(values: Any) -> bool:
    """Returns whether a user's column has an array, and not a single value, for each example."""
    if isinstance(values, TokenColumn) or getattr(values, "ndim", 0) > 1:
        return True
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
        return False
    first: Any = next(iter(values), None) if getattr(values, "ndim", 1) else None  # type: ignore[call-overload]
    return is_array(first.as_py() if hasattr(first, "as_py") else first)


class JoinedDataset(UnpackedDataset):
    """The dataset that `concat` returns."""


def concat(datasets: Iterable[UnpackedDataset]) -> JoinedDataset:
    """Concatenates fine-tuning datasets into one finite dataset, without copying their ids.

    Args:
        datasets: Unpacked datasets with the same tokenizer and `context_len`. They may be of different types, but
            pairs go only with pairs, and prompts only with prompts. List one twice to up-sample it.

    Returns:
        A dataset with the examples of each in turn, the columns that all of them have, and the first one's
        `pad_id`.

    >>> from jaxloader import ExampleDataset
    >>> a, b = (ExampleDataset([{"input_ids": [n, n]}], context_len=1) for n in (1, 2))
    >>> [row.inputs.tolist() for row in concat([a, b, b])]
    [[1], [2], [2]]
    """
    if isinstance(datasets, dict) or not isinstance(datasets, Iterable):
        raise TypeError(f"concat takes a list of fine-tuning datasets, not {type(datasets).__name__}.")
    parts = [_examples_of(number, dataset) for number, dataset in enumerate(datasets)]
    if not parts:
        raise ValueError("concat needs at least one dataset.")
    _check_compatible(parts)
    records, dropped, skipped, longest = zip(*(part.record_counts for part in parts), strict=True)
    return JoinedDataset(
        Examples(
            tuple(map(join_selections, zip(*(part.sides for part in parts), strict=True))),
            parts[0].context_len,
            parts[0].pad_id,
            concat_columns([readers_of(part.example_stats) for part in parts]),
            RecordCounts(sum(records), sum(dropped), sum(skipped), max(longest)),
            tuple({id(build): build for part in parts for build in part.builds}.values()),
            _concat_token_columns([part for part in parts if len(part)] or parts),
        )
    )


def _examples_of(number: int, dataset: object) -> Examples:
    if isinstance(dataset, UnpackedDataset) and isinstance(source := source_of(dataset), Examples):
        return source
    raise TypeError(
        f"concat takes fine-tuning datasets, but item {number} is a {type(dataset).__name__}. Concatenate before you "
        "pack, wrap a corpus in ExampleDataset, and combine other datasets with mix."
    )


def _check_compatible(parts: list[Examples]) -> None:
    for number, part in enumerate(parts):
        if part.kind != parts[0].kind:
            raise TypeError(
                f"Dataset {number} holds {part.kind}, but dataset 0 holds {parts[0].kind}. Pairs join only "
                "pairs, and prompts only prompts. Give each kind its own loader."
            )
        if part.context_len != parts[0].context_len:
            raise ValueError(
                f"Dataset {number} has context_len={part.context_len}, but dataset 0 has {parts[0].context_len}. "
                "Build them with the same context_len."
            )
    if mismatch := tokenizer_mismatch(parts):
        if mismatch.certain:
            raise ValueError(mismatch.message)
        warn(mismatch.message)


def _concat_token_columns(parts: list[Examples]) -> dict[str, TokenColumn]:
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.token_columns):
        if all(name in part.token_columns for part in parts):
            columns[name] = TokenColumn.concatenate(name, [part.token_columns[name] for part in parts])
        elif all(name in part.columns for part in parts):
            raise DataError(
                f"The column {name!r} has a value for each token in some of these datasets, and one value for each "
                "example in others. Use with_columns to give it the same form in all of them."
            )
    return columns
