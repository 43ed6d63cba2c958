import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.corpus.corpus import as_corpus, store_of
from tests.batches import assert_same, write_documents
from tests.corpus.writers import write
from tests.documents import corpora, documents, held
from tests.storage.web_server import serving


@pytest.mark.slow
@settings(max_examples=60)
@given(corpora(), st.data())
def test_selections_and_parts_of_them_equal_lists_of_documents(case, data):
    docs, corpus = case
    for step in data.draw(st.lists(st.sampled_from(["indices", "mask", "part"]), min_size=1, max_size=3)):
        if step == "indices" and docs:
            indices = data.draw(st.lists(st.integers(-len(docs), len(docs) - 1), max_size=2 * len(docs)))
            indices += [0] * (len(indices) == len(docs))
            docs, corpus = [docs[n] for n in indices], corpus.select(indices)
        elif step == "mask":
            mask = data.draw(st.lists(st.booleans(), min_size=len(docs), max_size=len(docs)))
            docs, corpus = [doc for doc, kept in zip(docs, mask, strict=True) if kept], corpus.select(mask)
        elif step == "part" and len(corpus) > 9:
            corpus, kept, left = jl.split(corpus, 0.7)[0], [], 0
            for doc in docs:
                if (room := len(corpus) - left) > 0 or (room == 0 and not doc.ids):
                    kept.append(doc._replace(ids=doc.ids[:room], learned=doc.learned[:room]))
                left += len(doc.ids)
            docs = kept

    store, ids = store_of(pickle.loads(pickle.dumps(corpus))), [i for doc in docs for i in doc.ids]
    learned = [flag for doc in docs for flag in doc.learned]
    owners = [n for n, doc in enumerate(docs) for _ in doc.ids]
    assert list(corpus) == ids and corpus[3:-2:5].tolist() == ids[3:-2:5]
    assert list(corpus.document_ends) == np.cumsum([len(doc.ids) for doc in docs]).tolist()
    assert corpus.columns["number"].tolist() == [doc.number for doc in docs]
    assert store.documents_at(np.arange(len(ids))).tolist() == owners
    spans = store.spans(0, len(ids))
    assert [s.document for s in spans for _ in range(s.start, s.stop)] == [docs[n].number for n in owners]
    if ids:
        width = data.draw(st.integers(1, len(ids)))
        starts = np.linspace(0, len(ids) - width, 5).astype(np.int64)
        assert store.windows(starts, width).tolist() == [ids[s : s + width] for s in starts]
        flags = store.learned(starts, width)
        assert all(learned) if flags is None else flags.tolist() == [learned[s : s + width] for s in starts]
        changes = [
            (r, c)
            for r, s in enumerate(starts)
            for c in range(1, width)
            if owners[s + c] != owners[s + c - 1]
        ]
        assert list(zip(*store.boundaries(starts, width), strict=True)) == changes


def test_the_later_part_of_a_cut_has_the_columns_of_its_documents():
    corpus = held(documents([40, 40, 40, 40]))
    for whole in (corpus, corpus.select([0, 1, 2, 3])):
        first, rest = jl.split(whole, 0.6)
        assert (first.columns["number"].tolist(), rest.columns["number"].tolist()) == ([0, 1, 2], [2, 3])
        assert list(rest.select([1, 0])) == [*range(121, 161), *range(97, 121)]


def test_a_selection_from_a_url_gives_the_rows_and_lines_of_a_local_one_for_a_request_a_document(tmp_path):
    lines = [json.dumps({"text": f"Document {n}. " * (1 + n % 30)}) for n in range(200)]
    (tmp_path / "web.jsonl").write_text("\n".join(lines))
    jl.tokenize(tmp_path / "web.jsonl", "bytes", tmp_path / "corpus", workers=1)
    with serving(tmp_path) as server:
        local, remote = (
            jl.load_tokens(path).select(np.arange(199, 0, -2))
            for path in (tmp_path / "corpus", f"{server.url}/corpus/manifest.json")
        )
        for make in (
            lambda corpus: jl.TokenDataset(corpus, 500, 500, isolate_documents=True),
            lambda corpus: jl.pack(jl.ExampleDataset(corpus, 500)),
        ):
            near, far = (
                jl.DataLoader(make(corpus), 4, shuffle=True, prefetch=0) for corpus in (local, remote)
            )
            server.requests.clear()
            assert_same(far.host_batch(0), near.host_batch(0))
            spans = [span for row in near.explain(0) for span in row.spans]
            assert 0 < len(server.requests) <= len(spans)
            origins = [span.origin for row in far.explain(0) for span in row.spans]
            assert origins == [f"web.jsonl:{span.document + 1}" for span in spans]


def test_a_state_is_refused_under_another_index_or_mask_but_not_under_other_files():
    docs = documents([30] * 6)
    batches = iter(jl.DataLoader(jl.TokenDataset(held(docs).select([4, 1, 1]), 8), 2, prefetch=0))
    batches.seek(1)
    saved = batches.get_state()

    def restore(corpus):
        iter(jl.DataLoader(jl.TokenDataset(corpus, 8), 2, prefetch=0)).set_state(saved)

    restore(held(docs, [2]).with_columns(unused=range(6)).select([1, 4]).select([1, 0, 0]))
    for other in (held(docs).select([1, 4, 1]), held(documents([30] * 6, masked=False)).select([4, 1, 1])):
        with pytest.raises(jl.StateError, match="corpus"):
            restore(other)


def test_the_fingerprint_of_a_selection_never_changes():
    ids, learned = [5, 6, 7, 8, 9], [True, False, True, True, True]
    [doc] = documents([0])
    docs = [doc._replace(ids=ids[:2], learned=learned[:2]), doc._replace(ids=ids[2:], learned=learned[2:])]
    assert store_of(held(docs).select([1, 0])).fingerprint() == (
        "5:b9dbb881d0b98f3678ec6b25d2490353, index 7cf634f9575459674281601f7bcc3e01, "
        "mask 5:01b2f821a68c954921103c7476346faf"
    )


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2, True], "i"),
        ([1, 2.5, np.float32(3)], "f"),
        ([True, False, True], "b"),
        (["a", "語" * 300, "c\0"], "T"),
        (np.array(["a", "b", "c"]), "T"),
        (np.array(["a", "b", "c"], object), "T"),
        (np.array([1, 2, 3], np.uint8), "u"),
    ],
)
def test_a_column_is_a_read_only_copy(values, kind):
    plain = held(documents([2, 3, 4]))
    corpus, expected = plain.with_columns(mine=values), list(values)
    values[0] = values[1]
    column = corpus.columns["mine"]
    assert (column.tolist(), column.dtype.kind, column.flags.writeable) == (expected, kind, False)
    assert pickle.loads(pickle.dumps(corpus.select([2, 1]))).columns["mine"].tolist() == expected[:0:-1]
    assert (list(plain.columns), list(corpus.columns)) == (["number"], ["number", "mine"])


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda corpus: corpus.with_columns(a=[1, 2]), ValueError, "has 2 values, but it needs 3"),
        (lambda corpus: corpus.with_columns(a=np.zeros((3, 2))), ValueError, "shape"),
        (lambda corpus: corpus.with_columns(a=[[1], [2, 3], []]), TypeError, r"holds \[1\]"),
        (lambda corpus: corpus.with_columns(a=7), ValueError, "shape"),
        (lambda corpus: corpus.with_columns(a=[1, "2", 3]), TypeError, "holds '2'"),
        (lambda corpus: corpus.with_columns(a=[1, None, 3]), TypeError, "holds None"),
        (lambda corpus: corpus.with_columns(a=np.zeros(3, complex)), TypeError, "complex"),
        (lambda corpus: corpus.with_columns(source=[1, 2, 3]), ValueError, "reserved"),
        (lambda corpus: corpus.with_columns(place=[1, 2, 3]), ValueError, "reserved"),
        (lambda corpus: corpus.columns["score"], KeyError, r"the columns are \['number'\]"),
        (lambda corpus: corpus.select([True, False]), ValueError, "2 values, but there are 3 documents"),
        (lambda corpus: corpus.select([0, 3]), IndexError, "3 is out of range"),
        (lambda corpus: corpus.select([-4]), IndexError, "-4 is out of range"),
        (lambda corpus: corpus.select(np.array([2**64 - 1], "u8")), IndexError, "out of range"),
        (lambda corpus: corpus.select([0.0, 1.0]), TypeError, "booleans or of integers"),
        (lambda corpus: corpus.select(lambda document: True), TypeError, "function"),
        (lambda corpus: as_corpus([1, 2]).select([0]), ValueError, "where documents end"),
        (lambda corpus: as_corpus([1, 2]).with_columns(a=[0]), ValueError, "where documents end"),
    ],
)
def test_bad_columns_and_selections_are_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call(held(documents([2, 3, 4])))


def test_a_column_of_64_bit_hashes_is_exact_or_refused():
    data, hashes = jl.ExampleDataset([{"input_ids": [1, 2]}] * 2, 1), [2**63 + 1, 3]
    wide, small, negative = (data.with_columns(hash=values) for values in (hashes, [4, 5], [-1, 0]))
    assert jl.concat([wide, small]).columns["hash"].tolist() == [*hashes, 4, 5]
    with pytest.raises(TypeError, match="numbers of up to 64 bits"):
        jl.concat([wide, negative]).columns["hash"]


def test_a_column_with_masked_values_is_refused():
    with pytest.raises(TypeError, match="masked array"):
        jl.ExampleDataset([{"input_ids": [1, 2]}] * 2, 1).with_columns(score=np.ma.masked_less([1, 5], 2))


def test_a_mask_of_integers_that_are_all_alike_is_told():
    data = jl.ExampleDataset([{"input_ids": [1, 2]}] * 3, 1)
    for value in (0, 1):
        with pytest.warns(UserWarning, match="treats them as indices"):
            data.select(np.full(3, value))


def test_a_mask_of_integers_is_told():
    with pytest.warns(UserWarning, match=r"astype\(bool\)"):
        held(documents([2, 3, 4])).select([1, 0, 1])


def test_views_of_files_pickle_without_their_ids(tmp_path):
    corpus = write_documents(tmp_path / "a.ds", np.arange(60_000), np.arange(1, 61) * 1000)
    part = jl.split(corpus.select(np.arange(60)[::-1]), 0.9, seed=0)[0]
    assert len(pickle.dumps(jl.pack(jl.ExampleDataset(part, 512, on_overflow="split")))) < 12_000


def test_documents_are_the_ids_between_the_ends_whatever_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxloader.corpus.corpus._CHUNK", 4)
    docs = [[], [1, 2], [3], [], list(range(10, 21)), [4, 5, 6], [7], []]
    ends = np.cumsum([len(ids) for ids in docs]).tolist()
    corpus = jl.load_tokens(
        write("datatrove", tmp_path / "a", np.array([i for ids in docs for i in ids], "u2"), ends)
    )
    assert [ids.tolist() for ids in corpus.documents()] == docs
    assert [ids.tolist() for ids in corpus.select([5, 4, 5]).documents()] == [docs[5], docs[4], docs[5]]
    with pytest.raises(ValueError, match="where documents end"):
        as_corpus([1, 2]).documents()
