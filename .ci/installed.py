"""The main job, from an install with no extras, outside the checkout."""

import argparse
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxloader as jl

package, command = Path(jl.__file__).parent, Path(sys.executable).with_name("jaxloader")
assert package.is_relative_to(Path.cwd()), package
assert (package / "py.typed").exists() and (package / "__init__.pyi").exists()
for name in jl.__all__:
    getattr(jl, name)

jax.config.update("jax_num_cpu_devices", 4)
for arguments in (
    ["train-tokenizer", argparse.__file__, "--vocab-size", "500", "--out", "tokenizer.model"],
    ["tokenize", argparse.__file__, "--tokenizer", "tokenizer.model", "--out", "corpus"],
    ["verify", "corpus"],
):
    subprocess.run([command, *arguments], check=True)

corpus = jl.load_tokens("corpus")
assert jl.load_tokenizer("tokenizer.model").decode(corpus[:-1]) == Path(argparse.__file__).read_text()
loader = jl.DataLoader(jl.TokenDataset(corpus, 16, 16), 8, sharding=jax.sharding.Mesh(jax.devices(), "data"))
x, y = next(iter(loader))
assert len(x.devices()) == 4
assert (np.ravel(x) == corpus[:128]).all() and (np.ravel(y) == corpus[1:129]).all()

try:
    jl.load_tokens(
        "s3://bucket/tokens.bin", storage_options={"endpoint_url": "http://127.0.0.1:9", "anon": True}
    )
except ImportError as error:
    assert "jaxloader[remote]" in str(error)
else:
    sys.exit("a URL opened without its extra")
