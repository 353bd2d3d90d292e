import raydata
from raydata.core.findings import Findings, printable


def test_only_what_a_terminal_would_obey_is_escaped():
    assert printable("é 猫\n\x1b[2J\r\x9b\u202e\udcff") == "é 猫\n" + r"\x1b[2J\r\x9b\u202e\udcff"
    assert printable("a\nb", lines=False) == r"a\nb"


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("x,y\n1,0\n2,1\n")
    config = {"kind": "table", "path": tmp_path / "rows.csv", "target": "y"}
    raydata.ingest(config, tmp_path / "a\x1b[2J\nb", num_actors=0)
    shown = capsys.readouterr().err
    assert r"a\x1b[2J\nb" in shown and "\x1b" not in shown


def test_a_warning_is_kept_once_and_every_rejected_input_is_listed():
    inner = Findings(warnings=["unused", "unused"], guesses=["commas"])
    inner.reject("a.mp4", "empty")
    findings = Findings(warnings=["clips: unused"])
    findings.include(inner, prefix="clips: ")
    assert findings.guesses == ["clips: commas"]
    assert findings.as_warnings() == ["Left out clips: a.mp4: empty", "clips: unused"]
