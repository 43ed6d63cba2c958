"""Each release's promises, recorded from its code. A failure means that users break: never edit the records."""

import pytest

from tests import released
from tests.text_helpers import hub_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASES = released.releases()


def pinned(kind):
    prefix = f"{kind}/"
    return [
        (key.removeprefix(prefix), value)
        for release in RELEASES
        for key, value in release.items()
        if key.startswith(prefix)
    ]


def each(kind):
    return pytest.mark.parametrize(("name", "then"), pinned(kind), ids=[name for name, _ in pinned(kind)])


@pytest.fixture
def dataset(name, unavailable):
    if name in released.DATASETS:
        return released.DATASETS[name]()
    tokenizer, make = released.WITH_HUB[name]
    return make(hub_folder(tokenizer, unavailable))


def test_every_released_call_still_fits():
    interface = released.interface()
    assert len(pinned("interface")) > 100
    for name, then in pinned("interface"):
        now = interface[name]
        if then is not None:
            # A required argument may gain a default.
            bare = [[kind, text.partition("=")[0]] for kind, text in now]
            now = [old if old in then else new for old, new in zip(bare, now, strict=True)]
            positional = [parameter for parameter in then if parameter[0] != "KEYWORD_ONLY"]
            assert now[: len(positional)] == positional and all(old in now for old in then), name
            assert all("=" in new[1] for new in now if new not in then), f"{name} has a new required argument"


def test_every_released_command_line_still_parses():
    flags, then = released.flags(), dict(pinned("flags"))
    for name, (*settings, choices) in pinned("flags"):
        assert flags[name][:3] == settings and set(choices) <= set(flags[name][3]), name
    commands = {name.split()[0] for name in then}
    required = {name for name, (_, needed, *_) in flags.items() if needed and name.split()[0] in commands}
    assert required and required <= then.keys()


@each("outcome")
def test_data_gives_the_rows_that_it_gave(name, then, dataset):
    now = released.outcome(dataset, name)
    assert {key: now[key] for key in then} == then


@each("state")
def test_saved_states_restore_and_are_still_saved_so(name, then, dataset):
    batches = iter(released.loader_of(dataset, name))
    batches.set_state(then)
    assert batches.step == released.STEP and batches.get_state() == then


@each("written")
def test_files_are_written_byte_for_byte_as_they_were(name, then, tmp_path, unavailable):
    if name != "bytes":
        hub_folder(name, unavailable)
    assert released.written(name, tmp_path) == then
