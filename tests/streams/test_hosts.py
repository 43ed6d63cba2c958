"""A stream on several real processes."""

import json
import time

import jax
import pytest

from tests.processes import finish, launched
from tests.streams import host
from tests.streams.support import numbered, write

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.slow]


def test_a_run_on_two_processes_that_is_killed_resumes_on_one_and_on_four(tmp_path):
    (tmp_path / "records").mkdir()
    for number, suffix in enumerate([".jsonl", ".parquet", ".jsonl.gz"]):
        write(tmp_path / f"records/{number}{suffix}", numbered(100 * number, 100 * number + 100))
    alone = host.loader(tmp_path)
    expected = [jax.tree.leaves(alone.host_batch(step)) for step in range(host.STEPS)]

    for count in (2, 1, 4):
        outputs = [tmp_path / f"shards-{number}-of-{count}.json" for number in range(count)]

        def arguments(address, number, count=count):
            return host.__file__, address, count, number, tmp_path

        with launched(count, arguments, tmp_path) as processes:
            while count == 2 and not all(output.exists() for output in outputs):
                assert all(process.poll() is None for process in processes), processes[0].log.read_text()
                time.sleep(0.05)
            if count != 2:
                finish(processes)
        steps = range(host.KILLED_AT) if count == 2 else range(host.CHECKPOINT, host.STEPS)
        assert sorted(shard for output in outputs for shard in json.loads(output.read_text())) == [
            [step, leaf, row, array[row : row + 2].tolist()]
            for step in steps
            for leaf, array in enumerate(expected[step])
            for row in (0, 2, 4, 6)
        ]
    assert (tmp_path / "state-0.json").read_text() == (tmp_path / "state-1.json").read_text()
