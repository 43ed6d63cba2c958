import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from model import Transformer

import jaxloader as jl

SCRIPT = Path(__file__).parents[2] / "tools" / "finetune.py"


def finetune(folder, *arguments):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_transformers_summed_loss_is_the_same_packed_and_unpacked():
    records = [jl.Alpaca(f"Count to {n}.", " ".join(map(str, range(n)))) for n in range(14)]
    data = jl.AlpacaDataset(records, "bytes", 160)
    unpacked, packed = (jl.DataLoader(rows, len(rows)).batch(0) for rows in (data, jl.pack(data)))
    model = Transformer(257, 160, width=32)

    @jax.jit
    def losses(batch):
        with jax.default_matmul_precision("highest"):
            each = jl.cross_entropy(model(batch), batch.labels, reduction="none")
        return each, each.sum()

    def learned_losses(batch):
        return np.sort(np.asarray(losses(batch)[0])[np.asarray(batch.loss_mask)])

    assert len(packed.inputs) < len(unpacked.inputs) / 2
    assert float(losses(packed)[1]) == pytest.approx(float(losses(unpacked)[1]), rel=1e-5)
    np.testing.assert_allclose(learned_losses(packed), learned_losses(unpacked), atol=1e-4)
    # The comparison notices the lack of either the mask or the positions.
    for broken in (packed.replace(segment_ids=None), packed.replace(positions=None)):
        assert np.abs(learned_losses(broken) - learned_losses(unpacked)).max() > 1e-2


def test_with_no_arguments_the_model_learns_to_answer_held_out_instructions(tmp_path):
    result = finetune(tmp_path)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", result.stdout).groups())
    assert after < before / 10
    assert re.search("[56] of 6 held-out answers are exactly right", result.stdout)
    assert not list(tmp_path.iterdir())


def test_it_trains_on_the_users_file_and_names_a_bad_one(tmp_path):
    records = [{"instruction": f"Double {n}.", "output": 2 * n} for n in range(5)]
    (tmp_path / "data.json").write_text(json.dumps(records))
    result = finetune(tmp_path, "--data", "data.json", "--steps", "2", "--batch-size", "2")
    assert result.returncode == 0, result.stderr
    assert "asked: 'Double" in result.stdout

    (tmp_path / "data.json").write_text(json.dumps([{"instruction": "Alone"}]))
    result = finetune(tmp_path, "--data", "data.json")
    assert result.returncode == 1 and "'output'" in result.stderr and "Traceback" not in result.stderr
