from pathlib import Path

import numpy as np
import pytest

from tests.forked import output_of


@pytest.mark.slow
def test_the_example_model_trains_under_jaxs_strict_modes(tmp_path):
    output = output_of(tmp_path, Path(__file__).with_name("strict_job.py"), jax_num_cpu_devices=2)
    assert "widen" not in output  # The loader would warn, and go on, if its program failed.
    for line in output.splitlines()[-2:]:
        losses = np.array(line.split(), float)
        assert len(losses) == 60 and losses[-10:].mean() < losses[:10].mean()
