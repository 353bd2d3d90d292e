"""The header of an array and the log of a table are refused by name, whatever they hold."""

import numpy as np
import pytest
from helpers import read_files
from mutations import flipped

from raydata import InputError
from raydata.formats.arrays import NpyFile, load_array


@pytest.mark.parametrize("read", [load_array, NpyFile])
def test_a_damaged_npy_header_gives_an_array_or_a_refusal(read, tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((4, 3)))
    whole = path.read_bytes()
    refusals = 0
    for seed in range(300):
        path.write_bytes(flipped(whole, seed, range(6, 80)))
        try:
            read(str(path), "features")
        except InputError:
            refusals += 1
    assert refusals
    for shape in (b"(-1, 3)", b"(4294967296, 4294967296)"):
        header = whole[:127].replace(b"(4, 3)", shape)[:127]
        path.write_bytes(header + whole[127:])
        with pytest.raises(InputError, match="declares the shape"):
            read(str(path), "features")


def test_a_delta_log_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "raw/_delta_log").mkdir(parents=True)
    (tmp_path / "raw/a.csv").write_text("x\n1\n")
    (tmp_path / f"raw/_delta_log/{0:020}.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match=r"Delta table that cannot be read"):
        read_files(tmp_path / "raw", tmp_path / "store")
