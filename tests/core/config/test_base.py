import warnings
from typing import Annotated

import pydantic
import pytest

import raydata
from raydata.core.config.base import BATCHES, NO_STAGE, Config, Seed, Shapes, read_config
from raydata.core.config.yaml_text import parse_yaml

GOOD = "kind: video\nindex_paths: [lists/é.txt]\nsize: [18, 32]\n"


def load(tmp_path, text, overrides=(), encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "c.yaml", overrides).build(raydata.VideoConfig)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_yaml_dict_and_python_agree_and_paths_start_at_the_file(tmp_path, encoding):
    values = {"index_paths": tmp_path / "lists/é.txt", "size": (18, 32)}
    typed = raydata.VideoConfig(**values)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        assert load(tmp_path, GOOD.replace("\n", "\r\n"), encoding=encoding) == typed
    assert any("Save it as UTF-8" in str(warning.message) for warning in said) == (
        encoding == "cp1252"
    )
    assert read_config(values).build(raydata.VideoConfig) == typed
    assert read_config(typed).build(raydata.VideoConfig) == typed
    with pytest.raises(pydantic.ValidationError):
        typed.clip_len = 2


def test_overrides_are_yaml_and_their_paths_start_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    overrides = ["size.0=9", "text.delimiter=tab", "val_ratio=1e-1", "index_paths=a=b.txt"]
    config = load(tmp_path, GOOD, overrides)
    assert (config.size, config.text.delimiter, config.val_ratio) == ((9, 32), "\t", 0.1)
    assert config.index_paths == (str(tmp_path.parent / "a=b.txt"),)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("clip_length: 3", "c.yaml, line 4: clip_length: unknown key; did you mean 'clip_len'"),
        ("text:\n  delimeter: x", "line 5: text.delimeter: .*'delimiter'"),
        ("clip_len: 0", "line 4: clip_len: should be greater than 0, not 0"),
        ("on_short: wrap", "'reject', 'loop' or 'pad'"),
        ("size: [1, 2]", "line 4: 'size' is given twice"),
        ("text:\n\theader: true", "line 5: .*spaces, not tabs"),
        ("val_ratio: 0.6\ntest_ratio: 0.4", "nothing for train"),
        ("group_pattern: '('", "not a regular expression"),
        ("x: !!python/object/apply:os.getcwd []", "Python tags"),
        ("x: " + "[" * 5000, "nested more than 32"),
        ("x: &x [*x]", "nested more than 32"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)),
            "more than 200,000 values",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_name_their_place_and_remedy(tmp_path, extra, message):
    with pytest.raises(raydata.ConfigError, match=message):
        load(tmp_path, GOOD + extra)


def test_a_typed_config_raises_raydatas_own_error():
    with pytest.raises(raydata.ConfigError, match="did you mean 'frame_skip'"):
        raydata.VideoConfig(index_paths="a", size=(1, 1), frameskip=2)
    with pytest.raises(raydata.ConfigError, match="did you mean 'video'"):
        raydata.ingest({"kind": "videos"})


def test_plain_scalars_follow_yaml_1_2():
    text = "base: &b {x: 1}\nv: {<<: *b, y: [no, 010, 1e-3, '5', 12:30, 2024-01-01, TRUE, ~]}"
    values = ["no", "010", 0.001, "5", "12:30", "2024-01-01", True, None]
    assert parse_yaml(text, "text")[0]["v"] == {"x": 1, "y": values}


class _Marked(Config):
    path: Annotated[str, NO_STAGE] = "rows.csv"
    seed: Annotated[Seed, Shapes("rows", "parts")] = 0
    parts: Annotated[int | None, Shapes("parts")] = None
    width: Annotated[int, BATCHES] = 8


def test_a_stage_is_keyed_by_the_fields_that_are_marked_with_it():
    config = _Marked(seed=3, width=4)
    assert config.stage_key("rows") == {"seed": 3}
    assert config.stage_key("parts") == {"seed": 3, "parts": None}
    assert config.keys_shaping("batches") == ("width",)


def test_a_forgotten_mark_or_a_misspelt_stage_gives_no_key():
    class Extended(_Marked):
        fold_case: bool = False

    with pytest.raises(TypeError, match="fold_case"):
        Extended().stage_key("rows")
    with pytest.raises(TypeError, match="rwos"):
        _Marked().stage_key("rwos")
