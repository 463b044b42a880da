import numpy as np
import pytest

from veilsum.crypto.field import PRIME
from veilsum.proofs.tag import Tagger

TAGGER = Tagger(bytes(32), b"view")


def random_words(count, seed=0, limit=2**31):
    return np.random.default_rng(seed).integers(-limit, limit, count, np.int32)


@pytest.mark.parametrize("count", [1, 32, 33, 1025, 32 * 1024, 33 * 1024 + 5, 600_000])
@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_spans_of_any_size_and_order_give_the_same_tag(count, dtype):
    words, rng = random_words(count), np.random.default_rng(count)
    cuts = [0, *np.sort(rng.integers(0, count + 1, 6)).tolist(), count]
    tag = TAGGER.running(words)
    for index in rng.permutation(len(cuts) - 1):
        tag.take(cuts[index], words[cuts[index] : cuts[index + 1]].astype(dtype))
    assert tag.finish() == TAGGER.of_words(words)


def test_tags_add_up_as_the_words_do_on_any_number_of_threads():
    one, other = (random_words(4_300_001, seed, 2**30) for seed in (1, 2))
    tag = TAGGER.running(one + other)
    tag.take(0, one + other)
    assert tag.finish() == (TAGGER.of_words(one) + TAGGER.of_words(other)) % PRIME


def test_every_word_counts():
    units = np.eye(2100, dtype=np.int32)
    assert len({0, *map(TAGGER.of_words, units)}) == 1 + len(units)
