import shutil
from pathlib import Path

import numpy as np
import platformdirs
import pytest
from support.ciphers import VIEW, encrypt_and_add, random_words

from veilsum import cores
from veilsum.ciphers import logarithms
from veilsum.ciphers.curve import MAX_WORDS, CurveCipher
from veilsum.ciphers.logarithms import Table, as_points
from veilsum.crypto import curve
from veilsum.errors import InputError, MalformedMessage
from veilsum.wire.blob import Blob
from veilsum.wire.files import write_record

SAMPLE = Path(__file__).parents[1] / "formats" / "logarithms-v1-128.bin"
OFF_THE_CURVE = (2).to_bytes(32, "little")
OF_ORDER_TWO = (2**255 - 20).to_bytes(32, "little")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


def points_of(values):
    return as_points(b"".join(map(curve.times_base, values)))


def with_last_point(ciphertext, change):
    data = bytes(ciphertext)
    return Blob(data[:-32], change(data[-32:]))


def test_every_value_of_a_width_with_giant_steps(cache):
    table, values = Table(128), np.arange(-1024, 1024, dtype=np.int32)
    points = points_of(values.tolist())
    assert np.array_equal(table.multiples(values), points)
    assert np.array_equal(table.logarithms(points, 11), values)


@pytest.mark.parametrize(("bits", "value"), [(8, 128), (8, -129), (11, 1024), (11, -1025)])
def test_no_logarithm_outside_the_width(cache, bits, value):
    assert Table(128).logarithms(points_of([0, value]), bits) is None


def test_a_point_must_match_in_full(cache):
    point = points_of([5]).copy()
    point[0, 2] ^= 1
    assert Table(128).logarithms(point, 8) is None


def test_24_bits(cache, monkeypatch):
    monkeypatch.setattr(logarithms, "_LARGEST_REACH", 1 << 14)
    rows = np.array([[-(2**22), 2**22, 0, 70_000], [-(2**22), 2**22 - 1, 0, -5]], np.int32)
    cipher = CurveCipher(4, 24, 2)
    assert np.array_equal(cipher.decrypt(VIEW, *encrypt_and_add(cipher, rows)), rows.sum(axis=0))


def test_threads_give_the_same_sum(monkeypatch):
    cipher, rows = CurveCipher(200, 12, 2), random_words(200, 12, 2)
    monkeypatch.setattr(cores, "available", lambda: 3)
    key_sum, total = encrypt_and_add(cipher, rows)
    monkeypatch.setattr(cores, "available", lambda: 1)
    assert np.array_equal(cipher.decrypt(VIEW, key_sum, total), rows.sum(axis=0))


def test_long_vectors_are_mapped_in_order(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 2)
    points = logarithms.map_points(lambda i: i.to_bytes(32, "little"), np.arange(10_001))
    assert points[:, 0].tolist() == list(range(10_001))


def test_equal_words_give_unrelated_points():
    cipher = CurveCipher(50, 12, 3)
    upload = cipher.encrypt(VIEW, cipher.draw_key(), np.zeros(50, np.int32))
    assert len(np.unique(as_points(bytes(upload)), axis=0)) == 50


def test_each_member_hashes_the_bases_once(monkeypatch):
    calls, real = [], curve.hash_to_point
    monkeypatch.setattr(curve, "hash_to_point", lambda *parts: calls.append(1) or real(*parts))
    cipher = CurveCipher(5, 12, 3)
    cipher.decrypt(VIEW, *encrypt_and_add(cipher, random_words(5, 12, 3)))
    assert len(calls) == 3 * 5


def test_keys_have_over_512_bits_and_room_for_the_cohort():
    keys = np.array([CurveCipher(1, 12, 3).draw_key() for _ in range(100)])
    widths = [int(limb).bit_length() for limb in keys.max(axis=0)]
    assert sum(widths) >= 512
    assert max(widths) + 12 <= 60


def test_a_point_off_the_curve_is_refused_and_leaves_the_sum():
    cipher, rows = CurveCipher(5, 12, 3), random_words(5, 12, 1)
    key, upload = encrypt_and_add(cipher, rows)
    false = with_last_point(upload, lambda _: OFF_THE_CURVE)
    running = cipher.start_sum()
    with pytest.raises(MalformedMessage):
        running.add(false)
    running.add(upload)
    with pytest.raises(MalformedMessage):
        cipher.decrypt(VIEW, key, false)
    assert np.array_equal(cipher.decrypt(VIEW, key, running.finish()), rows[0])


@pytest.mark.parametrize("shift", [OF_ORDER_TWO, curve.times_base(5000)], ids=["order", "range"])
def test_a_failure_does_not_show_where_or_why(shift):
    cipher, rows = CurveCipher(40, 12, 3), random_words(40, 12, 1)
    key, upload = encrypt_and_add(cipher, rows)
    opened = cipher.decrypt(VIEW, key, with_last_point(upload, lambda p: curve.add(p, shift)))
    assert (opened == rows[0]).mean() < 0.2


@pytest.mark.parametrize(
    ("arguments", "text"),
    [((MAX_WORDS + 1, 16, 3), "1,048,576"), ((1, 25, 3), "bits=24"), ((1, 24, 4097), "4,096")],
)
def test_limits_are_named(arguments, text):
    with pytest.raises(InputError, match=text):
        CurveCipher(*arguments)


def test_the_table_is_stored_in_the_committed_format(cache):
    Table(128)
    assert (cache / SAMPLE.name).read_bytes() == SAMPLE.read_bytes()


def test_a_stored_table_is_not_built_again(cache, monkeypatch):
    cache.mkdir()
    shutil.copy(SAMPLE, cache)
    monkeypatch.delattr(logarithms, "_count_up")
    assert Table(128).logarithms(points_of([-77]), 8).tolist() == [-77]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(SAMPLE.read_bytes()[:-32]),
        lambda path: path.write_bytes(SAMPLE.read_bytes()[:-32] + curve.IDENTITY),
        lambda path: write_record(path, "logarithms", 1, curve.IDENTITY),
    ],
    ids=["empty", "cut", "altered", "another reach"],
)
def test_a_damaged_table_is_rebuilt(cache, damage):
    cache.mkdir()
    damage(cache / SAMPLE.name)
    assert Table(128).logarithms(points_of([-128]), 8).tolist() == [-128]
    assert (cache / SAMPLE.name).read_bytes() == SAMPLE.read_bytes()


def test_no_writable_cache_is_needed(cache):
    cache.write_text("a file where the folder should be")
    assert Table(128).logarithms(points_of([3]), 8).tolist() == [3]
