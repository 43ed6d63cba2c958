import functools
import gc
import hashlib
import itertools
import os
import pickle
import shutil
import struct
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxloader import DataError, load_tokens
from jaxloader.corpus import index
from jaxloader.corpus.corpus import Corpus, as_corpus, store_of
from jaxloader.spans import Span
from jaxloader.storage import mapped
from tests.corpus.writers import FORMATS, WITH_ENDS, random_ends, text_like, write

IDS = text_like(40_000)
linux = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")


@pytest.fixture(params=["mapped", "positional"])
def reader(request, monkeypatch):
    """Runs a test through maps, and as for a corpus that is too large for them."""
    if request.param == "positional":
        monkeypatch.setattr(mapped, "MOST_MAPS", 0)


def cut(folder, ids, bounds, dtypes=("<u2",)):
    pieces = zip(np.split(ids, bounds), itertools.cycle(dtypes))
    return [write("npy", folder / str(n), piece.astype(dtype)) for n, (piece, dtype) in enumerate(pieces)]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Cuts `IDS` into files once for all tests, which must not change them."""
    return functools.cache(lambda bounds, *dtypes: cut(tmp_path_factory.mktemp("cut"), IDS, bounds, dtypes))


def plain_windows(ids, starts, width):
    return np.array([ids[start : start + width] for start in starts]).reshape(len(starts), width)


@pytest.mark.parametrize("dtypes", [["<u2"], [">u2"], ["<u2", "<u4", ">i4"], ["<u8", "<i4"]], ids=str)
@pytest.mark.parametrize(
    "bounds", [[], [20_000], [1, 2, 3, 700, 701, 39_999], range(400, 40_000, 400)], ids=len
)
def test_windows_and_slices_are_the_same_however_the_files_are_cut(pieces, reader, bounds, dtypes):
    corpus, rng = load_tokens(pieces(tuple(bounds), *dtypes)), np.random.default_rng(0)
    for count, width in ((0, 5), (1, 40_000), (7, 20_000), (40, 1), (40, 1025), (900, 33)):
        last = len(IDS) - width
        for starts in (rng.integers(0, last + 1, count), np.linspace(0, last, count).astype(np.int64)):
            windows = store_of(corpus).windows(starts, width)
            assert np.array_equal(windows, plain_windows(IDS, starts, width))
            assert windows.dtype == corpus.dtype and windows.flags.c_contiguous and windows.flags.writeable
    for key in (
        slice(None),
        slice(399, 1300),
        slice(-5, 10**9),
        slice(9, 3),
        slice(None, None, -7),
        slice(5, 900, 401),
    ):
        assert np.array_equal(corpus[key], IDS[key])
    assert store_of(corpus).fingerprint() == store_of(as_corpus(IDS.tolist())).fingerprint()


def test_indexing_follows_python_and_never_reads_outside(tmp_path, reader):
    corpus = load_tokens(cut(tmp_path, IDS, [100]))
    assert (corpus[0], corpus[-1], corpus[np.int32(100)]) == (IDS[0], IDS[-1], IDS[100])
    assert np.array_equal(np.asarray(corpus), IDS)
    for outside in (40_000, -40_001):
        with pytest.raises(IndexError):
            corpus[outside]
    for start in (-1, 39_996):
        with pytest.raises(IndexError):
            store_of(corpus).windows(np.array([0, start]), 5)


def test_a_huge_unsigned_id_beside_signed_files_does_not_wrap(tmp_path):
    paths = [
        write("npy", tmp_path / "a", np.array([2**64 - 1], "u8")),
        write("npy", tmp_path / "b", np.array([1])),
    ]
    with pytest.raises(DataError, match=str(2**64 - 1)):
        store_of(load_tokens(paths)).windows(np.array([0]), 2)


def test_results_are_never_views_of_the_corpus():
    ids = np.arange(1000)
    corpus = as_corpus(ids)
    for result in (
        corpus[:],
        store_of(corpus).windows(np.array([0]), 1000),
        store_of(corpus).windows(np.arange(600), 2),
    ):
        assert not np.shares_memory(result, ids)


def test_threads_share_a_corpus_from_its_first_read(pieces, reader):
    corpus = load_tokens(pieces(tuple(range(400, 40_000, 400)), "<u2"))
    starts = np.random.default_rng(0).integers(0, 39_000, (32, 200))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda row: store_of(corpus).windows(row, 50), starts))
    assert np.array_equal(np.concatenate(results), plain_windows(IDS, starts.ravel(), 50))


@pytest.mark.parametrize(
    "tokens",
    [[3, 5, 7], (3, 5, 7), range(3, 8, 2), np.arange(3, 8)[::2], np.array([3, 5, 7], ">i4"), b"\3\5\7"],
)
def test_arrays_lists_and_ranges_are_corpora(tokens):
    assert store_of(as_corpus(tokens)).windows(np.array([1, 0]), 2).tolist() == [[5, 7], [3, 5]]
    assert list(pickle.loads(pickle.dumps(as_corpus(tokens)))) == [3, 5, 7]


@pytest.mark.parametrize(
    ("tokens", "error", "cause"),
    [
        ("train.bin", TypeError, "load_tokens"),
        ([1.0, 2.0], TypeError, "integers"),
        ([True], TypeError, "integers"),
        ([[1], [2]], ValueError, "one dimension"),
        ([[1], [2, 3]], ValueError, "flat"),
        (None, TypeError, "NoneType"),
        ([1, 2**70], DataError, "at token 1"),
        ([-1, 2**63], DataError, "at token 1"),
    ],
)
def test_what_is_not_ids_is_refused(tokens, error, cause):
    with pytest.raises(error, match=cause):
        as_corpus(tokens)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(WITH_ENDS), st.integers(1, 300), st.integers(1, 150)),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
    st.data(),
)
def test_document_ends_boundaries_and_spans_equal_a_plain_reference(shards, held, data):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "MAX_ENDS_IN_MEMORY", 10**6 if held else 0)
        paths, ends, total = [], [], 0
        for number, (kind, count, documents) in enumerate(shards):
            own = random_ends(count, documents, seed=count)
            paths.append(write(kind, Path(folder, str(number)), IDS[total : total + count], own))
            ends, total = ends + [total + end for end in own], total + count
        whole = load_tokens(paths)
        assert list(whole.document_ends) == ends
        start = data.draw(st.just(0) | st.integers(0, total - 1))
        stop = data.draw(st.just(total) | st.integers(start + 1, total))
        corpus, size = Corpus(store_of(whole).view(start, stop)), stop - start
        inside = [end - start for end in ends if (start < end or not start) and end <= stop]
        inside += [size] * (size not in inside)

        positions = np.arange(-1, size + 2)
        assert np.array_equal(
            store_of(corpus).documents_at(positions), np.searchsorted(inside, positions, "right")
        )
        assert (list(corpus.document_ends), corpus.document_ends[-1]) == (inside, size)
        assert corpus.document_ends[::-2].tolist() == inside[::-2]
        assert store_of(corpus).ends_fingerprint() == reference_fingerprint(inside)

        width = data.draw(st.integers(1, size))
        starts = np.random.default_rng(0).integers(0, size - width + 1, 20)
        expected = [
            (row, end - s)
            for row, s in enumerate(starts)
            for end in sorted(set(inside))
            if 0 < end - s < width
        ]
        assert list(zip(*store_of(corpus).boundaries(starts, width), strict=True)) == expected
        assert np.array_equal(
            store_of(corpus).windows(starts, width), plain_windows(IDS[start:], starts, width)
        )

        documents = [
            span.document for span in store_of(corpus).spans(0, size) for _ in range(span.start, span.stop)
        ]
        assert documents == np.searchsorted(ends, np.arange(start, stop), "right").tolist()


def test_spans_are_cut_at_files(tmp_path):
    paths = [str(path) for path in cut(tmp_path, IDS, [10, 12])]
    places = [(paths[0], 8, 10), (paths[1], 0, 2), (paths[2], 0, 3)]
    assert store_of(load_tokens(paths)).view(5, 99).spans(3, 10) == tuple(
        Span(file=f, start=a, stop=b) for f, a, b in places
    )
    assert store_of(as_corpus(IDS)).spans(3, 9) == (Span(start=3, stop=9),)


def sparse_datatrove(folder, ends):
    (path := folder / "a.ds").touch()
    os.truncate(path, 2 * int(ends[-1]))
    ends.astype("<u8").tofile(f"{path}.index")
    return path


@pytest.mark.parametrize("lengths", ["even", "wild"])
def test_a_large_index_is_searched_without_being_read(tmp_path, monkeypatch, lengths):
    monkeypatch.setattr(index, "MAX_ENDS_IN_MEMORY", 1000)
    rng = np.random.default_rng(0)
    ends = np.cumsum(
        rng.geometric(0.01, 10**6)
        if lengths == "even"
        else 1 + np.minimum(rng.pareto(0.4, 10**6), 1e8).astype(int)
    )
    path, positions = (
        sparse_datatrove(tmp_path, ends),
        ends[rng.integers(0, 10**6 - 1, 300)] - rng.integers(0, 2, 300),
    )
    tracemalloc.start()
    found = store_of(load_tokens(path)).documents_at(positions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, np.searchsorted(ends, positions, "right"))
    assert peak < ends.nbytes / 4


@pytest.mark.parametrize("most_held", [0, 10**6])
def test_damage_deep_in_an_index_is_found_when_it_is_read(tmp_path, monkeypatch, most_held):
    monkeypatch.setattr(index, "MAX_ENDS_IN_MEMORY", most_held)
    ends = np.arange(1, 30_000) * 10
    ends[5000] = 7
    corpus = load_tokens(sparse_datatrove(tmp_path, ends))
    with pytest.raises(DataError, match=r"a\.ds\.index is damaged"):
        store_of(corpus).boundaries(np.array([49_990]), 100)


def reference_fingerprint(numbers):
    """As docs/reference/token-formats.md defines it."""
    count = len(numbers)
    if count > 32768:
        numbers = [numbers[i * (count - 256) // 127 + j] for i in range(128) for j in range(256)]
    return f"{count}:{hashlib.sha256(struct.pack(f'<{len(numbers)}q', *numbers)).hexdigest()[:32]}"


GOLDEN = {
    0: "0:e3b0c44298fc1c149afbf4c8996fb924",
    6: "6:bbb3027827d48556eca1bf1d3f92b224",
    32768: "32768:a67a60efac0ed236c9f96c6dbc11a349",
    32769: "32769:35894b701296e25e872c4fe39dc0e59e",
    1000000: "1000000:f5d5f79bdacef26fff4ffc2f80b8683a",
}


@pytest.mark.parametrize("count", GOLDEN)
def test_fingerprints_never_change(count):
    ids = [i * i % 50257 for i in range(count)]
    assert store_of(as_corpus(ids)).fingerprint() == reference_fingerprint(ids) == GOLDEN[count]


def test_the_fingerprint_of_document_ends_never_changes(tmp_path):
    corpus = load_tokens(sparse_datatrove(tmp_path, np.arange(1, 50_001) * 3))
    assert store_of(corpus).ends_fingerprint() == "50000:2bc87b99e341822965259486ff6ebf94"


def replace(path):
    """With a file of the same size and time."""
    status, other = path.stat(), path.with_name("other")
    other.write_bytes(path.read_bytes()[::-1])
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\1\2")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**7))  # The clock may not have ticked yet.


CHANGES = [
    lambda path: os.truncate(path, 0),
    lambda path: os.truncate(path, 10**6),
    replace,
    overwrite,
    os.unlink,
]


@pytest.mark.parametrize("change", CHANGES, ids=["cut", "grown", "replaced", "overwritten", "deleted"])
@pytest.mark.parametrize("files", [1, 8, 400])
def test_a_changed_file_raises_on_the_very_next_read(tmp_path, pieces, reader, files, change):
    paths = list(pieces(range(40_000 // files, 40_000, 40_000 // files), "<u2"))
    paths[files // 2] = Path(shutil.copy(paths[files // 2], tmp_path))
    corpus, starts = load_tokens(paths), np.arange(0, 39_990, 50)
    store_of(corpus).windows(starts, 9)
    pickled = pickle.dumps(corpus)
    change(paths[files // 2])
    for each in (corpus, corpus, pickle.loads(pickled)):
        with pytest.raises(DataError, match=f"{files // 2}.npy changed"):
            store_of(each).windows(starts, 9)
        with pytest.raises(DataError, match="changed"):
            each[:]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_corpus_pickles_as_its_absolute_paths(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    path = write(kind, Path("a"), IDS, random_ends(40_000, 5000))
    part = Corpus(store_of(load_tokens(path)).view(10, 30_000))
    facts = store_of(part).fingerprint(), store_of(part).ends_fingerprint(), store_of(part).spans(5, 50)
    pickled = pickle.dumps(part)
    monkeypatch.chdir("/")
    copy = pickle.loads(pickled)
    assert len(pickled) < 6000
    assert (
        store_of(copy).fingerprint(),
        store_of(copy).ends_fingerprint(),
        store_of(copy).spans(5, 50),
    ) == facts
    overwrite(Path(store_of(copy).spans(0, 1)[0].file))
    for each in (copy, pickle.loads(pickled)):
        with pytest.raises(DataError, match="changed"):
            store_of(each).windows(np.array([0]), 5)


def test_a_memmap_or_part_of_one_pickles_as_its_path(tmp_path):
    np.save(path := tmp_path / "a.npy", IDS)
    whole = np.load(path, "r")
    for array in (whole, whole[77:30_000], np.asarray(whole)[5:], np.memmap(path, "<u2", "r", 10_000)):
        pickled = pickle.dumps(as_corpus(array))
        assert len(pickled) < 3000
        assert np.array_equal(pickle.loads(pickled)[:], array)
    os.truncate(path, 200)
    with pytest.raises(DataError, match="cut to 200 bytes"):
        as_corpus(whole)


def test_a_memmap_that_differs_from_its_file_keeps_its_own_ids(tmp_path):
    np.save(path := tmp_path / "a.npy", IDS)
    private, stale = np.load(path, "c"), np.load(path, "r")
    private[12_345] += 1
    assert np.array_equal(as_corpus(private)[:], private)
    replace(path)
    assert np.array_equal(as_corpus(stale)[:], IDS)
    path.unlink()
    assert np.array_equal(as_corpus(stale)[:], IDS)


@linux
def test_maps_go_with_their_corpus_and_a_huge_one_makes_none(tmp_path):
    corpus = load_tokens(cut(tmp_path, IDS, [5]))
    store_of(corpus).windows(np.array([0]), 9)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del corpus
    gc.collect()
    with (tmp_path / "huge").open("wb") as file:
        file.seek(2 * (10**12 - 2))
        file.write(b"\7\0\11\0")
    huge = load_tokens(tmp_path / "huge", "uint16")
    assert store_of(huge).windows(np.array([10**12 - 3, 5]), 3).tolist() == [[0, 7, 9], [0, 0, 0]]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
