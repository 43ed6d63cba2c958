"""Mixtures of datasets, and their weights as exact shares."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from jaxloader.aliases import Dataset
from jaxloader.arguments import flag, integer
from jaxloader.datasets.base import RowDataset, Source, schema_of, source_of
from jaxloader.datasets.checks import check_dataset
from jaxloader.datasets.rows import sides, width
from jaxloader.datasets.tokenizer_mismatch import tokenizer_mismatch
from jaxloader.sampling.interleave import Shares
from jaxloader.sampling.keys import MAIN_SOURCE
from jaxloader.sampling.plan import Plan
from jaxloader.sampling.schedule import Stages, as_stages
from jaxloader.terminal import counted, warn

Weights = Mapping[str, float | Fraction | str]

_FRACTION = re.compile(r"([0-9]+)(?:/([1-9][0-9]*))?")
_MAX_READABLE_DENOMINATOR = 10**6
_MAX_STAGES_SHOWN = 8


class StreamedDataset:
    """Base class of datasets that have no length, and whose rows only a loader can read. See `stream`."""


class Mixture:
    """Named datasets and their shares of the rows, as made by `mix`. It is endless and has no `len`.

    Pass it to a `DataLoader` in place of a dataset.

    >>> mix({"web": [1, 2, 3], "code": [4, 5]}, {"web": 3, "code": 1})
    Mixture(code 25%, web 75%)
    """

    def __init__(self, sources: dict[str, Dataset], shares: Stages[Shares], carry: bool = False) -> None:
        self._sources = sources
        self._shares = shares
        self._carry = carry

    def __repr__(self) -> str:
        starts = list(self._shares)
        shown = starts if len(starts) <= _MAX_STAGES_SHOWN else [starts[0], starts[-1]]
        parts = [f"from step {at:,}: " * (at > 0) + as_percentages(self._shares[at]) for at in shown]
        if len(shown) < len(starts):
            parts.insert(1, counted(len(starts) - len(shown), "more stage"))
        return f"Mixture({'; '.join(parts + ['carry=True'] * self._carry)})"


def mix(
    sources: Mapping[str, Dataset], weights: Weights | Stages[Weights], *, carry: bool = False
) -> Mixture:
    """Interleaves datasets so that each has its share of the rows at every point of a run.

    Args:
        sources: The datasets, by name. Each runs through its own epochs, in an order that depends on its name.
        weights: A number for each name, on any scale, or `stages` of such dicts. A name that is left out has
            weight 0. A weight may also be a fraction as an iterator's state spells it, such as `"1/5"`.
        carry: Whether each stage makes up for the rounding of the stages before it. Pass True if the weights
            change often, because otherwise the rounding adds up, and a small source may get no rows at all.

    Returns:
        An endless `Mixture`, to pass to a `DataLoader`.

    >>> mix({"web": [1, 2, 3], "code": [4, 5]}, weights={"web": 7, "code": 3})
    Mixture(code 30%, web 70%)
    """
    _check_sources(sources)
    check_sources_agree(
        {name: source_of(data) for name, data in sources.items() if isinstance(data, RowDataset)}
    )
    shares = as_stages(weights, lambda stage: shares_of(stage, sources))
    return Mixture(dict(sorted(sources.items())), shares, flag("carry", carry))


def as_mixture(data: Dataset | Mixture) -> tuple[Mapping[str, Dataset], Stages[Shares]]:
    """Returns the datasets by name, and their shares. A plain dataset is a mixture of one source."""
    if isinstance(data, Mixture):
        return data._sources, data._shares
    return {MAIN_SOURCE: data}, Stages({0: {MAIN_SOURCE: Fraction(1)}})


def uses_carry(data: Dataset | Mixture) -> bool:
    """Returns whether `data` is a mixture that was made with `carry=True`."""
    return isinstance(data, Mixture) and data._carry


def warn_of_drift(plan: Plan) -> None:
    """Warns if the rounding of many stages leaves a source over 10 rows and 5% away from its share."""
    if plan.carry:
        return
    drifts = [
        f"{name!r} gets {counted(given, 'row')} instead of {due:,}"
        for name, (given, due) in sorted(plan.drift().items())
        if abs(given - due) > max(10, due / 20)
    ]
    if drifts:
        warn(
            f"The weights of this mixture change so often that rounding adds up. Before step {max(plan.shares):,}, "
            f"{', '.join(drifts[:3])}{', and more' * (len(drifts) > 3)}. For a new run, pass carry=True to mix(). "
            "That changes the order, so leave it out to resume a run that was started without it."
        )


def capped_weights(
    sources: Mapping[str, Dataset], weights: Weights, *, rows: int, max_epochs: float
) -> dict[str, Fraction]:
    """Adjusts the weights of a mixture so that no source is repeated more than `max_epochs` times.

    The rows that a source cannot give go to the other sources, in proportion to their weights.

    Args:
        sources: The datasets, by name, as for `mix`.
        weights: The weights that you would like, for one stage.
        rows: How many rows the run or stage draws: its steps times its batch size.
        max_epochs: The most epochs that any source may run through in those rows.

    Returns:
        The exact share of each source, to pass to `mix` as its weights.

    >>> capped_weights({"web": range(1000), "maths": range(10)}, {"web": 1, "maths": 1}, rows=100, max_epochs=2)
    {'maths': Fraction(1, 5), 'web': Fraction(4, 5)}
    """
    _check_sources(sources)
    if streams := [name for name, data in sources.items() if isinstance(data, StreamedDataset)]:
        raise TypeError(
            f"capped_weights needs the length of each source, but {streams[0]!r} is a stream, whose length is "
            "unknown. Tokenize it into a corpus first, or choose its weight yourself."
        )
    if isinstance(weights, Stages):
        raise TypeError(
            "capped_weights takes the weights of one stage. Call it for each, with that stage's rows."
        )
    wanted, rows = shares_of(weights, sources), integer("rows", rows, 1)
    epochs = Fraction(*_exact_ratio("max_epochs", max_epochs))
    caps = {name: epochs * len(sources[name]) / rows for name in wanted}
    if (most := math.floor(sum(caps.values()) * rows)) < rows:
        needed = math.ceil(100 * Fraction(rows, sum(len(sources[name]) for name in wanted))) / 100
        raise ValueError(
            f"In {max_epochs} epochs the sources with a weight give {most:,} rows, which is {rows - most:,} short of "
            f"rows={rows:,}. Add data, train on fewer rows, or pass max_epochs={needed}."
        )
    shares = dict.fromkeys(sorted(sources), Fraction(0))
    left, weight_left = Fraction(1), Fraction(1)
    # Sources are taken in the order in which they would reach their caps.
    for name in sorted(wanted, key=lambda name: caps[name] / wanted[name]):
        shares[name] = min(caps[name], left * wanted[name] / weight_left)
        left, weight_left = left - shares[name], weight_left - wanted[name]
    return shares


def _check_sources(sources: object) -> None:
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError('sources must be a dict from name to dataset, such as {"web": web, "code": code}')
    if not sources:
        raise ValueError("A mixture needs at least one source")
    for name, data in sources.items():
        if isinstance(data, Mixture):
            raise TypeError(f"Source {name!r} is a mixture, and mixtures do not nest. List its sources here.")
        if not isinstance(data, StreamedDataset):
            check_dataset(data, f"Source {name!r}")


def check_sources_agree(sources: Mapping[str, Source]) -> None:
    """Raises unless the rows of these sources can share a batch. Warns if their tokenizers differ."""
    schemas = {name: schema_of(source) for name, source in sources.items()}
    lengths = {name: width(schema) for name, schema in schemas.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The sources of a mixture must have rows of one length, but have {lengths}. Give them the same "
            "context_len."
        )
    for side, what in (("chosen.", "preference pairs"), ("prompt.", "prompts")):
        if 0 < len(names := [name for name in sources if side in sides(schemas[name])]) < len(sources):
            raise ValueError(
                f"Sources {names} give {what} and the others do not, so they cannot share a batch"
            )
    if len(sources) > 1 and (mismatch := tokenizer_mismatch(list(sources.values()))):
        warn(mismatch.message)


def shares_of(weights: object, sources: Collection[str]) -> Shares:
    """Checks a user's weights, and returns the share of each source that has one, in order of name."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from source name to number, not {weights!r:.60}")
    ratios = {}
    for name, weight in weights.items():
        if name not in sources:
            hint = " For a schedule, pass stages({step: weights})." if isinstance(name, int) else ""
            raise ValueError(f"There is a weight for {name!r}, but the sources are {sorted(sources)}.{hint}")
        if not isinstance(weight, str):
            ratios[name] = _exact_ratio(f"The weight of {name!r}", weight)
        elif fraction := _FRACTION.fullmatch(weight):
            ratios[name] = int(fraction[1]), int(fraction[2] or 1)
        else:
            raise TypeError(
                f"The weight of {name!r} must be a number, or a fraction such as '1/5', not {weight!r:.60}"
            )
    scale = math.lcm(*(denominator for _, denominator in ratios.values()))
    whole = {name: numerator * (scale // denominator) for name, (numerator, denominator) in ratios.items()}
    if not (total := sum(whole.values())):
        raise ValueError(f"At least one weight must be above 0, but the weights are {dict(weights)}")
    return {name: Fraction(weight, total) for name, weight in sorted(whole.items()) if weight}


def _exact_ratio(what: str, number: Any) -> tuple[int, int]:
    """Returns the numerator and denominator of a number that must not be negative. `what` names it in errors."""
    if type(number) not in (int, float):
        if hasattr(number, "__array__") and np.ndim(number) == 0:
            number = np.asarray(number)[()]
        if isinstance(number, bool) or not isinstance(number, numbers.Real | Decimal):
            raise TypeError(f"{what} must be a number, not {number!r:.60}")
    if not math.isfinite(number) or number < 0:
        raise ValueError(f"{what} must be finite and at least 0, not {number}")
    # A float counts as the decimal that it prints as, so that 0.7 and 0.3 mix just as 7 and 3 do.
    return (number if isinstance(number, Fraction) else Decimal(str(number))).as_integer_ratio()


def as_percentages(shares: Shares) -> str:
    """Formats the shares as rounded percentages."""
    return ", ".join(f"{name} {float(share) * 100:.4g}%" for name, share in shares.items())


def as_source_code(shares: Shares) -> str:
    """Formats weights that give exactly these shares, as close as possible to how the user wrote them.

    >>> as_source_code(shares_of({"a": 1 / 6, "b": 5 / 6}, "ab"))
    "{'a': 1/6, 'b': 5/6}"
    """
    texts = next(texts for texts, weights in _spellings(shares) if shares_of(weights, shares) == shares)
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"


def _spellings(shares: Shares) -> Iterator[tuple[Mapping[str, object], Mapping[str, float]]]:
    """Yields ways to write weights near these shares, shortest first: the text and the value of each."""
    scale = math.lcm(*(share.denominator for share in shares.values()))
    whole = {name: int(share * scale) for name, share in shares.items()}
    if scale > _MAX_READABLE_DENOMINATOR:
        simple = {name: share.limit_denominator(_MAX_READABLE_DENOMINATOR) for name, share in shares.items()}
        yield simple, {name: float(share) for name, share in simple.items()}
        # Floats that were divided by their sum: decimals that add up to nearly a power of ten.
        for digits in range(round(math.log10(scale)) + 1, round(math.log10(scale)) + 9):
            floats = {
                name: weight * round(Fraction(10**digits, scale)) / 10**digits
                for name, weight in whole.items()
            }
            yield floats, floats
    yield whole, whole
