"""The hash behind every random choice. docs/reference/order.md specifies it, and it can never change."""

from enum import IntEnum

import numpy as np

from jaxloader.aliases import Array

Words = Array
"""An array of uint32 words, of NumPy or of JAX, with at least one axis: NumPy scalars warn when they wrap."""

GOLDEN = 0x9E3779B9
MAIN_SOURCE = "main"


class Use(IntEnum):
    """A tag for each use of the seed, so that adding a use changes no other."""

    SHUFFLE = 1
    RANDOM = 2
    SOURCE = 3
    TRANSFORM = 4
    ROW_KEY = 5
    BLOCKS = 6
    BORDERS = 7
    BLOCK_ROWS = 8
    SPLIT = 9
    STREAM_RANGES = 10
    STREAM_ROWS = 11


def scramble(x: Words) -> Words:
    """MurmurHash3's 32-bit finaliser: a bijection in which each input bit reaches each output bit."""
    x = x ^ (x >> 16)
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def hash_words(*words: Words | int) -> Words:
    """Hashes several words, which broadcast against each other, into one."""
    state: Words = np.zeros(1, np.uint32)
    for word in words:
        state = scramble((state + np.uint32(GOLDEN)) ^ (np.uint32(word) if isinstance(word, int) else word))
    return state


def halves(values: Array) -> tuple[Words, Words]:
    """Splits integers that are not negative into their high and low 32-bit words."""
    # Two shifts, because shifting an int32 by 32 bits is undefined.
    return (values >> 16 >> 16).astype(np.uint32), values.astype(np.uint32)


def make_key(use: Use, seed: Words | int, high: Words, low: Words) -> tuple[Words, Words]:
    """Derives a 64-bit key from the seed and the two halves of a 64-bit counter."""
    return hash_words(use, 0, seed, high, low), hash_words(use, 1, seed, high, low)


def source_seed(seed: int, name: str) -> int:
    """Derives the seed of a source. "main" keeps the loader's seed, so that a plain run can become a mixture."""
    return seed if name == MAIN_SOURCE else int(hash_words(Use.SOURCE, seed, *name.encode())[0])


def row_keys(seed: Words | int, rank: tuple[Words, Words]) -> Array:
    """Computes the `key` column, `[rows, 2]`, from the seed of each row's source and the `halves` of its rank."""
    words = make_key(Use.ROW_KEY, seed, *rank)
    return words[0].__array_namespace__().stack(words, axis=-1)


def row_generator(seed: int, rank: int) -> np.random.Generator:
    """Returns the generator that a transform gets for the row of this rank in a source with this seed."""
    words = np.array([Use.TRANSFORM, seed, *divmod(rank, 2**32)], np.uint32)
    return np.random.Generator(np.random.PCG64(words))
