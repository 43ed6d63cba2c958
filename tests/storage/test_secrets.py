"""Keys, logins and signatures reach the server and nothing else."""

import os

import pytest

import jaxloader as jl
from jaxloader import DataError, load_tokens
from jaxloader.corpus.corpus import store_of
from jaxloader.storage.redaction import redact_message, redact_url
from tests.corpus.writers import write
from tests.storage.samples import ENDS, IDS, everything_said


def test_a_login_and_a_signature_reach_the_server_and_nothing_else(server, site, tmp_path):
    server.query = "Expires=1&Signature=hush%2Fhush%3D"
    write("megatron", site / "m", IDS, ENDS)
    (site / "text.bin").write_text("Not ids at all.\n" * 9)
    base = server.url.replace("://", "://me:hushword@") + "/bucket"
    corpus = load_tokens(f"{base}/m.bin?{server.query}")
    loader = jl.DataLoader(jl.TokenDataset(corpus, 8, isolate_documents=True), 2, prefetch=0)
    said = [
        repr(corpus),
        repr(loader),
        str(loader.explain(0)),
        repr(store_of(corpus).spans(0, 9)),
        str(iter(loader).get_state()),
    ]
    load_tokens(f"{base}/m.bin?{server.query}", cache_dir=tmp_path / "cache")
    said += os.listdir(tmp_path / "cache")
    for name, fault in (
        ("text.bin", None),
        ("absent", None),
        ("*.bin", None),
        ("m.bin", 500),
        ("m.bin", "drop"),
    ):
        server.always(fault)
        with pytest.raises((OSError, DataError)) as caught:
            load_tokens(f"{base}/{name}?{server.query}")
        said.append(everything_said(caught.value))
    assert f"{server.url}/bucket/m.bin" in said[0]
    assert not [text for text in said if "hush" in text]


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://bucket/x"),
        ("https://u:p@ss@host:8/a@b?t", "https://host:8/a@b"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("s3://bucket/part?.bin", "s3://bucket/part?.bin"),
        ("az://box/x?sig=1", "az://box/x"),
        ("abfss://box@account.dfs.core.windows.net/x", "abfss://box@account.dfs.core.windows.net/x"),
        ("abfss://me:hush@account/x", "abfss://account/x"),
    ],
)
def test_urls_are_shown_without_secrets(url, public):
    assert redact_url(url) == public


def test_scrubbing_covers_nested_options_and_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FROMTHEENV")
    options = {"client_kwargs": {"aws_secret_access_key": "a/b+cdef", "region_name": "north"}}
    assert redact_message("FROMTHEENV a/b+cdef a%2Fb%2Bcdef north", "", options) == "*** *** *** north"


@pytest.mark.parametrize("password", ["hush#word", "hush?word", "hush/word", "a[hush]word"])
def test_a_password_that_breaks_its_url_is_refused_and_not_shown(server, password):
    with pytest.raises(ValueError, match=r"password.*quote") as caught:
        load_tokens(server.url.replace("://", f"://127.0.0.1:{password}@") + "/bucket/a.bin")
    assert "hush" not in everything_said(caught.value) and not server.requests
