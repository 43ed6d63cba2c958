"""What the manuals of itsubaki/gpt, node-llm, TorchLean and dataloader-rs show, done through jaxloader."""

import dataclasses
import itertools
import json
import threading

import jax
import numpy as np
import pytest

import jaxloader as jl
from jaxloader import causal_lm


def take(loader, count):
    return list(itertools.islice(loader, count))


def gob_of(ids):
    """A Go `[]int` in encoding/gob."""

    def unsigned(number):
        size = (number.bit_length() + 7) // 8
        return bytes([number]) if number < 128 else bytes([256 - size]) + number.to_bytes(size)

    value = bytes.fromhex("ff8200") + unsigned(len(ids)) + b"".join(unsigned(2 * token) for token in ids)
    return bytes.fromhex("0cff81020102ff820001040000") + unsigned(len(value)) + value


class CodePoints:
    """A tokenizer with nothing but `encode`."""

    def encode(self, text):
        return list(map(ord, text))


class TestItsubakiGpt:
    def test_six_tokens_in_batches_of_two(self):
        data = jl.TokenDataset([0, 1, 2, 3, 4, 5], context_len=2)
        x, y = next(iter(jl.DataLoader(data, batch_size=2, shuffle=False)))
        assert len(data) == 4
        assert (x.tolist(), y.tolist()) == ([[0, 1], [1, 2]], [[1, 2], [2, 3]])

    def test_a_gob_file_gives_shuffled_batches(self, tmp_path):
        (tmp_path / "codes.bin").write_bytes(gob_of(range(2000)))
        data = jl.TokenDataset(jl.load_tokens(tmp_path / "codes.bin"), context_len=256)
        x, y = next(iter(jl.DataLoader(data, batch_size=32, shuffle=True)))
        assert (x.shape, x.dtype) == (y.shape, y.dtype) == ((32, 256), np.int32)
        np.testing.assert_array_equal(x, x[:, :1] + np.arange(256))
        np.testing.assert_array_equal(y, x + 1)
        assert x[:, 0].tolist() != sorted(x[:, 0].tolist())

    def test_a_batch_runs_on_into_the_next_epoch(self):
        data = jl.TokenDataset(range(6), context_len=2)
        assert [x[:, 0].tolist() for x, _ in take(jl.DataLoader(data, 3), 2)] == [[0, 1, 2], [3, 0, 1]]

    def test_each_epoch_is_shuffled_anew(self):
        loader = jl.DataLoader(jl.TokenDataset(range(52), context_len=2), 20, shuffle=True)
        first, second = np.concatenate([x[:, 0] for x, _ in take(loader, 5)]).reshape(2, 50).tolist()
        assert sorted(first) == sorted(second) == list(range(50))
        assert first != second

    def test_any_dataset_of_id_lists_takes_the_place_of_ours(self):
        x, y = jl.DataLoader([([1, 2, 3], [2, 3, 4]), ([5, 6, 7], [6, 7, -100])], 2).batch(0)
        assert (x.tolist(), y.tolist()) == ([[1, 2, 3], [5, 6, 7]], [[2, 3, 4], [6, 7, -100]])
        assert x.dtype == np.int32

    @pytest.mark.parametrize("load", [jl.load_tokens, jl.load_alpaca])
    def test_loading_raises_where_go_would_panic(self, tmp_path, load):
        with pytest.raises(FileNotFoundError):
            load(tmp_path / "absent.bin")
        (tmp_path / "cut.bin").write_bytes(gob_of(range(2000))[:-9])
        with pytest.raises(jl.DataError):
            load(tmp_path / "cut.bin")

    def test_the_alpaca_prompt(self):
        assert (
            jl.alpaca_format("Write add function")
            == "### Instruction:\nWrite add function\n\n### Response:\n"
        )

    @pytest.mark.filterwarnings("ignore:.*truncated")
    @pytest.mark.parametrize("context_len", [512, 50])
    def test_an_alpaca_file_is_masked_shifted_and_padded_or_cut(self, tmp_path, context_len):
        (tmp_path / "alpaca.json").write_text(
            json.dumps([{"instruction": "Add", "response": "return a + b"}])
        )
        records = jl.load_alpaca(tmp_path / "alpaca.json")
        assert records == [jl.Alpaca("Add", "return a + b")]

        prompt = CodePoints().encode("### Instruction:\nAdd\n\n### Response:\n")
        answer = CodePoints().encode("return a + b<|endoftext|>")
        data = jl.AlpacaDataset(records, CodePoints(), context_len)
        x, y = data[0]
        assert len(data) == 1
        assert x.tolist() == (prompt + answer[:-1] + [0] * 512)[:context_len]
        assert y.tolist() == ([-100] * (len(prompt) - 1) + answer + [-100] * 512)[:context_len]


class TestNodeLlm:
    @pytest.mark.parametrize(
        ("stride", "starts"), [(4, [0, 4]), (2, [0, 2, 4, 6]), (1, list(range(8))), (7, [0, 7])]
    )
    def test_the_window_slides_by_its_stride_while_a_target_fits(self, stride, starts):
        tokens = list(range(100, 112))
        data = jl.TokenDataset(tokens, context_len=4, stride=stride)
        assert len(data) == len(starts)
        assert [row.inputs.tolist() for row in data] == [tokens[s : s + 4] for s in starts]
        assert [row.labels.tolist() for row in data] == [tokens[s + 1 : s + 5] for s in starts]

    def test_chunks_are_grouped_into_tensors(self):
        batches = list(jl.DataLoader(jl.TokenDataset(range(17), 4, stride=4), 2, epochs=1))
        assert all(isinstance(batch.inputs, jax.Array) for batch in batches)
        assert np.ravel([batch.inputs for batch in batches]).tolist() == list(range(16))


class TestTorchLean:
    def test_token_sample_neither_invents_nor_drops_a_token(self):
        x, y = causal_lm.token_sample([[1, 2, 3], [4, 5, 6]])
        assert (x.tolist(), y.tolist()) == ([[1, 2], [4, 5]], [[2, 3], [5, 6]])

    def test_one_hot_inputs_adds_a_last_axis(self):
        assert causal_lm.one_hot_inputs([[2], [0]], 3).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]

    def test_one_hot_sample_keeps_any_batch_shape(self):
        x, y = causal_lm.one_hot_sample([[[0, 1, 1]]], 2)
        assert (x.tolist(), y.tolist()) == ([[[[1, 0], [0, 1]]]], [[[[0, 1], [0, 1]]]])

    def test_batches_follow_from_tokens_seed_and_step(self):
        def starts(function=causal_lm.token_batch, seed=1, step=2):
            x, _ = function(range(99), vocab_size=99, batch_size=8, context_len=4, seed=seed, step=step)
            return (x if x.ndim == 2 else x.argmax(-1))[:, 0].tolist()

        assert starts() == starts() == starts(causal_lm.one_hot_batch)
        assert starts(seed=2) != starts() != starts(step=3)

    def test_ids_are_validated_at_the_corpus_boundary(self):
        with pytest.raises(jl.DataError, match="is 99"):
            causal_lm.token_batch(range(100), vocab_size=99, batch_size=1, context_len=4, seed=0, step=0)

    def test_byte_sample_counts_utf8_bytes(self):
        x, y = causal_lm.byte_sample("é!", context_len=2, vocab_size=16, encode=lambda byte: byte % 16)
        assert (x.argmax(-1).tolist(), y.argmax(-1).tolist()) == ([0x3, 0x9], [0x9, 0x1])

    def test_byte_samples_are_spread_padded_and_may_be_none(self):
        def texts(text, count):
            samples = causal_lm.byte_samples(text, context_len=3, window_count=count, pad_id=ord("."))
            return [bytes(y.argmax(-1).tolist()) for _, y in samples]

        assert texts("abcdefghij", 3) == [b"bcd", b"def", b"fgh"]
        assert texts("ab", 2) == [b"b..", b"b.."]
        assert texts("abcdefghij", 0) == []

    def test_byte_batch_repeats_one_window(self):
        x, y = causal_lm.byte_batch("abcd", batch_size=3, context_len=2)
        assert (x.argmax(-1).tolist(), y.argmax(-1).tolist()) == ([[97, 98]] * 3, [[98, 99]] * 3)


class TestDataloaderRs:
    def test_a_collator_may_sum_its_samples(self):
        assert next(iter(jl.DataLoader([1, 2, 3], 3, collate=sum))) == 6

    def test_labels_and_features_are_collated_by_position(self):
        points = [(i % 2, [float(i), 10.0 * i]) for i in range(4)]
        labels, (xs, ys) = next(iter(jl.DataLoader(points, 2, collate=jl.default_collate)))
        assert (labels.tolist(), xs.tolist(), ys.tolist()) == ([0, 1], [0, 1], [0, 10])

    def test_the_list_collator_gives_the_samples_unchanged(self):
        samples = [np.zeros(1), "text"]
        batch = jl.DataLoader(samples, 2, collate=jl.list_collate).batch(0)
        assert list(map(id, batch)) == list(map(id, samples))

    def test_scalars_maps_arrays_and_a_type_of_ones_own(self):
        @dataclasses.dataclass
        class Sample:
            name: str
            fields: dict

        samples = [Sample(name, {"flag": True, "grid": np.ones((2, 3))}) for name in "ab"]
        batch = jl.DataLoader(samples, 2, collate=jl.default_collate).batch(0)
        assert batch.name == ["a", "b"]
        assert (batch.fields["flag"].tolist(), batch.fields["grid"].shape) == ([True, True], (2, 2, 3))
        assert isinstance(batch.fields["grid"], jax.Array)

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize(
        ("good", "odd"),
        [([1], [1, 2]), ({"a": 1}, {"b": 1}), (np.ones(1), np.ones(2))],
        ids=["len", "key", "shape"],
    )
    def test_a_sample_that_breaks_a_rule_fails_its_batch_alone(self, workers, good, odd):
        batches = iter(jl.DataLoader([good, odd, good, good], 2, collate=jl.default_collate, workers=workers))
        with pytest.raises(jl.DataError, match="Sample 1"):
            next(batches)
        assert jax.tree.leaves(next(batches))[0].shape[0] == 2

    def test_the_collator_runs_on_the_worker_that_fetched_the_samples(self):
        class Threads:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return threading.get_ident()

        loader = jl.DataLoader(Threads(), 2, workers=2, collate=lambda ids: {*ids, threading.get_ident()})
        for threads in take(loader, 4):
            assert len(threads) == 1
            assert threading.get_ident() not in threads

    def test_pinning_changes_no_batch_and_needs_no_accelerator(self):
        assert jl.DataLoader(np.eye(2), 2, pin_memory=True).batch(0).tolist() == [[1, 0], [0, 1]]
