import importlib
import re
import subprocess
import sys
import threading

import pytest

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function

PRELUDE = """
import collections, dataclasses, enum, functools, logging, math, operator, re
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
import numpy as np, pandas as pd, pyarrow as pa

@dataclasses.dataclass(slots=True)
class Slots:
    limit: int

class Colour(enum.Enum):
    RED, BLUE = 1, 2

a, b = [1], [2]
"""
PAIRS = [
    ("date(2024, 1, 1)", "date(2024, 1, 2)"),
    ("datetime(2024, 1, 1)", "datetime(2024, 1, 1, tzinfo=timezone.utc)"),
    ("timedelta(1)", "timedelta(2)"),
    ("Decimal('1.5')", "Decimal('1.6')"),
    ("Fraction(1, 2)", "Fraction(1, 3)"),
    ("1j", "2j"),
    ("range(3)", "range(4)"),
    ("slice(3)", "slice(4)"),
    ("Path('a')", "Path('b')"),
    ("re.compile('a')", "re.compile('a', re.I)"),
    ("re.compile('a').match", "re.compile('b').match"),
    ("math.floor", "math.ceil"),
    ("np.log", "np.exp"),
    ("operator.itemgetter(0)", "operator.itemgetter(1)"),
    ("functools.cache(lambda: 1)", "functools.cache(lambda: 2)"),
    ("bytearray(b'a')", "bytearray(b'b')"),
    ("collections.deque([1])", "collections.deque([2])"),
    ("collections.defaultdict(int)", "collections.defaultdict(list)"),
    ("Slots(1)", "Slots(2)"),
    ("Colour.RED", "Colour.BLUE"),
    ("{date(2024, 1, 1), Colour.RED, 'x', 'y'}", "{date(2024, 1, 2), Colour.RED, 'x', 'y'}"),
    ("[a, b, a]", "[a, b, b]"),
    ("np.zeros((2, 3))", "np.zeros((3, 2))"),
    ("np.zeros(2, 'i4')", "np.zeros(2, 'f4')"),
    ("np.random.default_rng(0)", "np.random.default_rng(1)"),
    ("pd.Series({'a': 1})", "pd.Series({'b': 1})"),
    ("pa.array([1])", "pa.array([2])"),
    ("logging.getLogger('a')", "logging.getLogger('b')"),
]


def function_using(value):
    scope = {"__name__": "a_notebook"}
    exec(compile(f"{PRELUDE}\nVALUE = {value}\ndef keep(row): return VALUE", "", "exec"), scope)
    return scope["keep"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("value", "other"), PAIRS)
def test_a_function_is_fingerprinted_with_the_values_that_it_uses(value, other):
    assert identity(function_using(value)) == identity(function_using(value))
    assert identity(function_using(value)) != identity(function_using(other))


def test_what_cannot_be_fingerprinted_is_said_and_never_equal():
    lock = threading.Lock()
    said = []

    def guarded(row):
        with lock:
            return row

    assert identity(guarded, said.append) != identity(guarded, said.append)
    assert re.match(r"guarded uses a _thread\.lock, .* never reused", said[0])


def test_modules_bases_files_and_variables_that_a_function_reads_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "words.txt").write_text("a")
    (tmp_path / "fp_settings.py").write_text("LIMIT = 1\nclass Base:\n    scale = 1")
    (tmp_path / "fp_late.py").write_text("FLOOR = 1")
    (tmp_path / "steps.py").write_text(
        "import os, fp_settings\n"
        "class Step(fp_settings.Base):\n"
        "    def __call__(self, row):\n"
        "        from fp_late import FLOOR\n"
        "        return fp_settings.LIMIT, FLOOR, open('words.txt'), os.environ['FP_DAY']\n"
    )
    step = load_function(f"{tmp_path}/steps.py:Step")()
    seen = [identity(step)]
    for change in (
        lambda: setattr(sys.modules["fp_settings"], "LIMIT", 2),
        lambda: setattr(sys.modules["fp_settings"].Base, "scale", 2),
        lambda: setattr(sys.modules["fp_late"], "FLOOR", 2),
        lambda: (tmp_path / "words.txt").write_text("ab"),
        lambda: monkeypatch.setenv("FP_DAY", "2"),
    ):
        assert identity(step) == seen[-1]
        change()
        assert identity(step) not in seen
        seen.append(identity(step))


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_every_process(tmp_path, monkeypatch):
    values = ", ".join(value for value, _ in PAIRS)
    (tmp_path / "f.py").write_text(
        f"{PRELUDE}\nimport torch\nfrom raydata.core.config.fingerprints import identity\n"
        f"VALUES = [{values}, torch.ones(2, dtype=torch.bfloat16), torch.nn.ReLU()]\n"
        "print(identity(lambda: VALUES))"
    )
    fingerprints = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        fingerprints.add(subprocess.check_output([sys.executable, tmp_path / "f.py"]))
    assert len(fingerprints) == 1


def test_code_in_a_folder_named_like_that_of_libraries_is_the_users(tmp_path, monkeypatch):
    folder = tmp_path / "our-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    (folder / "fp_ours.py").write_text("LIMIT = 1\ndef step(row):\n    return LIMIT")
    module = importlib.import_module("fp_ours")
    before = identity(module.step)
    module.LIMIT = 2
    assert identity(module.step) != before
