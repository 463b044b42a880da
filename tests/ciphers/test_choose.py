import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import veilsum
from veilsum.ciphers.choose import choose_cipher
from veilsum.ciphers.lattice import LatticeCipher

ROUND_TRIP = """
import sys
import numpy as np
from veilsum.ciphers.choose import choose_cipher
words = np.arange(int(sys.argv[1]), dtype=np.int32)
cipher = choose_cipher("lattice", len(words), 32, 10)
key = cipher.draw_key()
assert (cipher.decrypt(b"", key, cipher.encrypt(b"", key, words)) == words).all()
if "numba" in sys.modules:
    from veilsum.ciphers import kernel
    print("loaded" if kernel._encrypt.stats.cache_hits else "compiled", kernel.__file__)
"""


def round_trip(words, **environment):
    command = [sys.executable, "-c", ROUND_TRIP, str(words)]
    inherited = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    return subprocess.check_output(command, env=inherited | environment, text=True)


@pytest.mark.parametrize("name", ["auto", "masks", "lattice", "curve"])
def test_no_words_need_no_cipher(name):
    assert choose_cipher(name, 0, 16, 100) is None


@pytest.mark.parametrize(
    ("members", "words", "bits"),
    [(10, 10**6, 32), (10, 124 * 10**6, 32), (10, 10**6, 16), (100, 10**5, 32), (1000, 16_384, 32)],
)
def test_auto_takes_masks_for_small_cohorts_and_small_models(members, words, bits):
    assert choose_cipher("auto", words, bits, members) is None


@pytest.mark.parametrize(("members", "words"), [(100, 10**6), (1000, 10**5), (40, 10**7)])
def test_auto_takes_the_lattice_for_large_cohorts(members, words):
    assert isinstance(choose_cipher("auto", words, 32, members), LatticeCipher)
    assert choose_cipher("masks", words, 32, members) is None


def test_parameters_tell_settings_apart():
    settings = [
        (name, words, bits, 10)
        for name in ("lattice", "curve")
        for words in (5, 6)
        for bits in (12, 13)
    ]
    settings.append(("lattice", 5, 12, 100))
    assert len({choose_cipher(*setting).parameters for setting in settings}) == len(settings)


def test_a_small_sum_does_not_import_numba():
    assert round_trip(16_384) == ""


@pytest.fixture
def read_only_install(tmp_path):
    """Files stand where cache folders would go, which stops root as well."""
    package = tmp_path / "veilsum"
    source = Path(veilsum.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "ciphers" / "__pycache__").touch()
    return {"PYTHONPATH": str(tmp_path)}, package / "ciphers" / "kernel.py"


def test_a_read_only_install_compiles_once(tmp_path, read_only_install):
    environment, kernel = read_only_install
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert round_trip(20_000, **environment) == f"compiled {kernel}\n"
    assert round_trip(20_000, **environment) == f"loaded {kernel}\n"


def test_the_kernel_runs_with_nowhere_to_write_and_no_vector_instructions(read_only_install):
    environment, kernel = read_only_install
    environment |= {"HOME": str(kernel), "XDG_CACHE_HOME": str(kernel), "NUMBA_CPU_NAME": "generic"}
    assert round_trip(20_000, **environment) == f"compiled {kernel}\n"
