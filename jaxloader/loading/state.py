"""Iterator state: what is saved, and when it may be restored. docs/guides/resuming.md specifies the format."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from jaxloader.datasets.base import Fingerprint
from jaxloader.datasets.mixture import as_percentages, as_source_code
from jaxloader.errors import StateError
from jaxloader.sampling.interleave import Shares
from jaxloader.sampling.plan import Plan
from jaxloader.sampling.samplers import MAX_SIZE, sequential_indices
from jaxloader.sampling.schedule import Stages
from jaxloader.streams import state as stream_state
from jaxloader.streams.source import StreamSource
from jaxloader.terminal import counted

T = TypeVar("T")

FORMAT = 1

_ROWS = "ids and labels"
"""The key under which the fingerprint of a dataset of examples has a hash of all its tokens."""
_ARGUMENTS = ("context_len", "stride", "pad_id", "buffer")
"""The keys of a fingerprint that are arguments of the dataset, so that a message can say what to pass."""
_MAX_STAGES_SHOWN = 8

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
_Share = Annotated[str, msgspec.Meta(pattern=r"^[1-9][0-9]{0,3999}(/[1-9][0-9]{0,3999})?$")]


class _SavedSource(msgspec.Struct):
    rows: _Positive | None
    """None for a stream."""
    fingerprint: dict[str, str | int | bool | None]
    stream: stream_state.SavedStream | None = None


class _SavedState(msgspec.Struct):
    """The shape of a state. A field with a default is saved only while it is used."""

    format: _Positive
    step: _Count
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    order: str
    sampler_probe: str | None
    batch_size: list[tuple[_Count, _Positive]]
    weights: list[tuple[_Count, dict[str, _Share]]]
    first_epoch: _Count
    epochs: _Positive | None
    drop_last: bool | Literal[0, 1]
    sources: dict[str, _SavedSource]
    skip: list[tuple[_Count, _Positive]] = []
    carry: bool = False


@dataclass(frozen=True)
class RunInfo:
    """Everything about a loader that decides its batches, and so has to match when a state is restored."""

    plan: Plan
    fingerprints: Mapping[str, Fingerprint]
    random_rows: bool
    """Whether the seed affects the rows themselves, through a transform or the column "key"."""
    streams: Mapping[str, StreamSource]


def saved_state(run: RunInfo, step: int) -> dict[str, Any]:
    """Returns the state of an iterator whose next step is `step`, in plain Python values."""
    plan = run.plan
    sources: dict[str, dict[str, Any]] = {
        name: {"rows": rows, "fingerprint": dict(run.fingerprints[name])} for name, rows in plan.sizes.items()
    }
    for name, stream in run.streams.items():
        drawn = plan.rows_drawn_before(plan.position_before_skip(step))[name]
        sources[name] |= {"rows": None, "stream": stream_state.saved_stream(stream, drawn)}
    return {
        "format": FORMAT,
        "step": step,
        "seed": plan.seed,
        "order": plan.order,
        "sampler_probe": _sampler_probe(plan, step),
        "batch_size": [[start, size] for start, size in plan.batch_size.items()],
        "weights": [
            [start, {name: str(share) for name, share in shares.items()}]
            for start, shares in plan.shares.items()
        ],
        "first_epoch": plan.first_epoch,
        "epochs": plan.epochs,
        "drop_last": plan.drop_last,
        "sources": sources,
        **({"skip": [list(entry) for entry in plan.skip.items()]} if plan.skip else {}),
        **({"carry": True} if plan.carry else {}),
    }


def restored_step(run: RunInfo, state: object) -> int:
    """Returns the step in `state`. Raises `StateError` unless `run` would have given the same batches before it."""
    saved = _parse(state)
    old, step = _saved_plan(saved), saved.step
    if step == 0 and old.first_epoch == run.plan.first_epoch:
        return step
    if differences := list(_differences(saved, old, run)) or list(_restore_streams(saved, old, run)):
        raise StateError(
            f"This loader would not have given the same {counted(step, 'step')} as the run that saved the state:\n"
            + "".join(f"- {difference}\n" for difference in differences)
            + f"To resume anyway, call seek({step}). Some rows may be repeated or skipped."
        )
    return step


def _sampler_probe(plan: Plan, step: int) -> str | None:
    """Identifies a user's sampler by a hash of the indices that it gives for the first step and the latest one."""
    if plan.order != "custom" or not step:
        return None
    digest = hashlib.sha256()
    for earlier in (0, step - 1):
        try:
            draw = plan.draw(range(earlier, earlier + 1), np.arange(plan.batch_size.at(earlier)))
            digest.update(draw.dataset_index.astype("<i8").tobytes())
        except Exception:
            digest.update(b"failed")  # That error belongs to its step, and must not prevent a checkpoint.
    return digest.hexdigest()[:16]


# Reading a state


def _parse(state: object) -> _SavedState:
    """Checks the type of each field of a state."""
    if not isinstance(state, Mapping):
        raise StateError(f"The state must be the dict that get_state() returned, not {type(state).__name__}.")
    values = {}
    for field in msgspec.structs.fields(_SavedState):
        if field.name in state:
            try:
                plain = msgspec.to_builtins(state[field.name], enc_hook=_as_builtin)
                values[field.name] = msgspec.convert(plain, field.type)
            except (msgspec.ValidationError, TypeError, RecursionError, UnicodeError):
                raise _damaged(field.name, f"is not valid: {state[field.name]!r:.80}") from None
        elif field.required:
            raise _damaged(field.name, "is missing")
        if values["format"] > FORMAT:  # Its other fields may have any shape.
            raise StateError(
                f"The state has format {values['format']}, and this release reads formats up to {FORMAT}. "
                "Upgrade jaxloader."
            )
    return _SavedState(**values)


def _as_builtin(value: Any) -> Any:
    """Some checkpoint libraries restore numbers as arrays, and dicts as other mappings."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(type(value))


def _saved_plan(saved: _SavedState) -> Plan:
    """Checks that the fields agree with each other, and returns the plan that they describe."""
    for name, schedule in (("batch_size", saved.batch_size), ("weights", saved.weights)):
        starts = [start for start, _ in schedule]
        if starts[:1] != [0] or starts != sorted(set(starts)):
            raise _damaged(name, "does not have stages in order from step 0")
    shares = {start: {name: Fraction(text) for name, text in texts.items()} for start, texts in saved.weights}
    if any(sum(stage.values()) != 1 or stage.keys() - saved.sources.keys() for stage in shares.values()):
        raise _damaged("weights", "does not divide the rows among its sources")
    if any((source.rows is None) == (source.stream is None) for source in saved.sources.values()):
        raise _damaged("sources", "has a source with neither a number of rows nor the chunks of a stream")
    plan = Plan(
        {name: source.rows or MAX_SIZE for name, source in saved.sources.items()},
        Stages(shares),
        Stages(dict(saved.batch_size)),
        sequential_indices,  # This plan is only used to count rows, so any order will do.
        seed=saved.seed,
        first_epoch=saved.first_epoch,
        epochs=saved.epochs,
        drop_last=bool(saved.drop_last),
        skip=dict(sorted(saved.skip)),
        carry=saved.carry,
    )
    if saved.step > plan.steps:
        raise _damaged("step", f"is past the end of its run: {saved.step}")
    return plan


def _damaged(field: str, problem: str) -> StateError:
    return StateError(
        f"The state is damaged: its {field!r} {problem}. Restore an earlier checkpoint, or call seek(step)."
    )


# Comparing the saved run with this one


def _differences(saved: _SavedState, old: Plan, run: RunInfo) -> Iterator[str]:
    """Yields a sentence, with advice, for each change that affects the steps before the saved one."""
    new, step = run.plan, saved.step
    if saved.order != new.order:
        yield f"the order was {saved.order} and is now {new.order}. Pass the shuffle= or sampler= of that run."
    elif old.seed != new.seed and (new.order != "sequential" or run.random_rows):
        yield f"seed was {old.seed} and is now {new.seed}. Pass seed={old.seed}."
    elif saved.sampler_probe != _sampler_probe(new, step):
        yield "the sampler gives other indices than it did. Pass the sampler of that run."
    if old.first_epoch != new.first_epoch:
        yield f"the run began at epoch {old.first_epoch}, not {new.first_epoch}. Use loader.epoch({old.first_epoch})."

    # The later checks count rows, so they would only repeat a difference in the batch sizes or in skip.
    if (at := _first_change(old.batch_size, new.batch_size, step)) is not None:
        schedule = _before(old.batch_size, step) | {step: new.batch_size.at(step)}
        yield (
            f"batch_size at step {at} was {old.batch_size.at(at)} and is now {new.batch_size.at(at)}. "
            f"To change it from here on, pass batch_size=stages({schedule})."
        )
        return
    if (skipped := _before(old.skip, step)) != _before(new.skip, step):
        ahead = {at: count for at, count in new.skip.items() if at >= step}
        yield (
            f"skip before this step was {skipped} and is now {_before(new.skip, step)}. Pass skip={skipped | ahead}, "
            "or restore a state that was saved at or before the step where you want to skip."
        )
        return

    counting = old
    if (at := _first_change(old.shares, new.shares, step)) is not None:
        yield _weights_difference(old.shares, new.shares, at, step)
    elif old.carry != new.carry and old.carry_matters(step):
        yield f"the mixture had carry={old.carry} and now has carry={new.carry}. Pass carry={old.carry} to mix()."
    else:
        # The new plan gives the same counts, and has already worked out its stages, which can be thousands.
        counting = new

    used = [
        name
        for name, count in counting.rows_drawn_before(old.position_before_skip(step)).items()
        if count and name in new.sizes
    ]
    changes = [change for name in used for change in _source_differences(saved, old, run, name)]
    yield from changes
    if changes:
        return
    drawn, drawn_now = (
        min(plan.position_before_skip(step), plan.rows or plan.position_before_skip(step))
        for plan in (old, new)
    )
    if step > new.steps or drawn != drawn_now:
        if drawn < old.position_before_skip(step):
            yield _partial_batch_difference(old, new, step)
        else:
            yield f"with epochs={new.epochs} the run has {new.rows:,} rows, but {drawn:,} were drawn. Raise epochs."


def _restore_streams(saved: _SavedState, old: Plan, run: RunInfo) -> Iterator[str]:
    """Gives each stream its saved chunks, or yields what differs. This builds a chunk, so it is checked last."""
    new, step = run.plan, saved.step
    for name, stream in run.streams.items():
        if not (drawn := new.rows_drawn_before(new.position_before_skip(step))[name]):
            continue
        progress = stream_state.parse(saved.sources[name].stream, stream, drawn, old.epochs)
        if progress is None:
            raise _damaged("sources", f"has chunks that the stream {name!r} cannot have had by step {step}")
        # If the stream is not drawn from again, it does not matter how its last batch would now be filled.
        later = [shares for start, shares in new.shares.items() if start > step]
        goes_on = any(name in shares for shares in [new.shares.at(step), *later])
        if progress.rows < drawn and goes_on and (old.epochs, old.drop_last) != (new.epochs, new.drop_last):
            yield (
                f"the run ended on a partial batch, which this loader would make differently. Pass epochs={old.epochs} "
                f"and drop_last={old.drop_last}. To repeat the data, start a new loader with another seed, without "
                f"the state. {_new_data_advice(old, step)}"
            )
        elif new.epochs is not None and progress.epoch >= new.epochs:
            yield f"the stream had begun epoch {progress.epoch}, counted from 0, but epochs={new.epochs}. Raise epochs."
        elif difference := stream.restore(progress):
            yield difference


def _weights_difference(old: Stages[Shares], new: Stages[Shares], at: int, step: int) -> str:
    was, now = as_percentages(old.at(at)), as_percentages(new.at(at))
    change = (
        f"and are now {now}" if was != now else "and now differ by a rounding error, as 1/6, 2/6 do from 1, 2"
    )
    past, added = _before(old, step), f"{step}: {as_source_code(new.at(step))}"
    if len(past) > _MAX_STAGES_SHOWN:
        schedule = f'{{start: shares for start, shares in state["weights"] if start < {step}}} | {{{added}}}'
    else:
        schedule = (
            "{"
            + "".join(f"{start}: {as_source_code(shares)}, " for start, shares in past.items())
            + added
            + "}"
        )
    return (
        f"the weights of the stage at step {at} were {was}, {change}. Pass {as_source_code(old.at(at))} for it. "
        f"To change them from here on, keep the past stages and add one: weights=stages({schedule})."
    )


def _partial_batch_difference(old: Plan, new: Plan, step: int) -> str:
    problem = "the run ended on a partial batch, which this loader would"
    if len(new.sizes) > 1:
        return (
            f"{problem} have filled with rows of the next epoch. That step is already trained, so call seek({step}) "
            "to continue with the mixture. No row is repeated because of this."
        )
    return (
        f"{problem} {'drop' if step > new.steps else 'fill with rows of the next epoch'}. To repeat the same data, "
        f"train on loader.epoch({old.first_epoch + (old.epochs or 0)}) without the state. To continue with new data, "
        "train on a new loader over only that data."
    )


def _source_differences(saved: _SavedState, old_plan: Plan, run: RunInfo, name: str) -> Iterator[str]:
    old, new = saved.sources[name].fingerprint, run.fingerprints[name]
    of = f"of source {name!r}" if len(run.plan.sizes) > 1 else "of the data"
    advice = f"Use the data of that run. {_new_data_advice(old_plan, saved.step)}"
    if (was_stream := saved.sources[name].rows is None) != (name in run.streams):
        yield f"the kind {of} has changed: it was {'' if was_stream else 'not '}a stream. {advice}"
        return
    # An option is in a fingerprint only while it is used, so one may have more keys than the other.
    if bool(old) != bool(new) or not (old.keys() <= new.keys() or new.keys() <= old.keys()):
        yield f"the kind {of} has changed. {advice}"
        return
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    # Records that are parsed differently may still give the same rows.
    if _ROWS in old and _ROWS not in keys:
        keys = [key for key in keys if key != "records"]
    for key in keys:
        change = f"it was {old.get(key)} and is now {new.get(key)}"
        if key in _ARGUMENTS:
            other = f" {_OTHER_LENGTH_ADVICE}" if key == "context_len" else ""
            yield f"the {key} {of} has changed: {change}. Pass {key}={old.get(key)}.{other}"
        elif key != _ROWS:
            cause = " (other files, other documents or another tokenizer)" if key == "corpus" else ""
            yield f"the {key} {of} has changed{cause}: {change}. {advice}"
    if _ROWS in keys and set(keys) <= {_ROWS, "records"}:
        yield (
            f"the {_ROWS} {of} have changed. Use the records, the options and any select or split of the saved run. "
            "If those are the same, an earlier version of jaxloader saved the state, and its rows were wrong: chats "
            "and prompts were corrected in version 0.3.0. Then continue with seek, or finish the run with the "
            "version that started it."
        )
    if not keys and old_plan.sizes[name] != run.plan.sizes[name]:
        yield f"the length {of} was {old_plan.sizes[name]} and is now {run.plan.sizes[name]}. {advice}"


_OTHER_LENGTH_ADVICE = (
    "To continue at another length, start a new loader at step 0, without the state. Over the same documents it "
    "repeats data that this run has seen, whatever its seed. To avoid that, give it other documents: hold them out "
    "for that stage with split(corpus, fraction) before the first stage starts."
)


def _new_data_advice(old: Plan, step: int) -> str:
    if old.first_epoch:
        return "To continue with new data, train on a new loader over only that data."
    if len(old.sizes) > 1:
        return f"New data of the same context_len can join the mixture in a new stage at step {step}."
    [name] = old.names
    ended_on_partial_batch = old.rows is not None and old.rows < old.position_before_skip(step)
    return (
        f'To continue with new data of the same context_len, load mix({{"{name}": old, "new": new}}, '
        f'stages({{0: {{"{name}": 1}}, {step}: {{"new": 1}}}})){" without epochs=" * (old.epochs is not None)}, and '
        + (f"call seek({step})." if ended_on_partial_batch else "restore this state.")
    )


def _before(schedule: Mapping[int, T], step: int) -> dict[int, T]:
    return {start: value for start, value in schedule.items() if start < step}


def _first_change(old: Stages[T], new: Stages[T], step: int) -> int | None:
    changes = (start for start in (*old, *new) if start < step and old.at(start) != new.at(start))
    return min(changes, default=None)
