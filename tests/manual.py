"""Runs a page of the docs from top to bottom, as a reader would: `python tests/manual.py PAGE`.

The page starts in an empty folder, but for the sample files of `raydata demo --files-only`.

| A block of | Is |
|---|---|
| `python` or `yaml` that opens with `# NAME.py` or `# NAME.yaml` | written to that file |
| any other `python` | run, with the names of the page's earlier blocks |
| any other `yaml` | ingested, and must give a batch. A sweep's config is swept |
| `sh` | run by bash, which stops at a command that fails |
| `output` | what the block before it prints. `...` stands for any text |

A comment on the line before a block exempts it: `<!-- run by tests/FILE.py::TEST -->`, or
`<!-- not run: REASON -->` for what needs a cloud, a GPU or a download.
"""

import contextlib
import doctest
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent

_BLOCK = re.compile(
    r"^(?:<!-- (?P<exemption>(?:run by|not run:) [^\n]*) -->\n)?"
    r"```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)
_FILE_NAME = re.compile(r"# ([\w./-]+\.(?:py|yaml))\n")
RUNNABLE = ("python", "sh", "yaml")


class Block(NamedTuple):
    language: str
    text: str
    line: int
    exemption: str | None

    @property
    def file_name(self):
        named = _FILE_NAME.match(self.text)
        return named[1] if named and self.language != "sh" else None


def blocks_of(page):
    text = Path(page).read_text()
    return [
        Block(
            language=match["language"],
            text=match["text"],
            line=text.count("\n", 0, match.start()) + 1,
            exemption=match["exemption"],
        )
        for match in _BLOCK.finditer(text)
    ]


def texts_of(page, language):
    return [block.text for block in blocks_of(page) if block.language == language]


def _offline(text):
    return text.replace("sentence-transformers/", f"{ROOT}/.models/")


def _run_python(block, names):
    path = Path(f"line{block.line}.py").resolve()
    path.write_text(_offline(block.text))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(path.read_text(), path, "exec"), names)
    return printed.getvalue()


def _run_shell(block):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", block.text],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"The block at line {block.line} failed:\n{done.stdout}")
    return done.stdout


def _run_config(block):
    import raydata

    path = Path(f"line{block.line}.yaml")
    path.write_text(_offline(block.text))
    if "model_search_space" in block.text:
        raydata.sweep(path, f"runs/{path.stem}", overrides=["num_workers=0"], progress=False)
        return
    data = raydata.ingest(path, num_actors=0, progress=False)
    with raydata.Loader(data, 2, split=next(iter(data.splits)), num_actors=0) as loader:
        next(iter(loader))


def _require_printed(block, printed):
    if printed is None:
        raise SystemExit(f"The output at line {block.line} follows no block that prints.")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    if not doctest.OutputChecker().check_output(block.text, printed, flags):
        raise SystemExit(f"Line {block.line} shows:\n{block.text}\nbut this is printed:\n{printed}")


def run_page(page):
    """In the current folder."""
    from raydata.cli.commands import demo

    demo(files_only=True)
    Path("tune").symlink_to(ROOT / "tune")
    sys.path.insert(0, os.getcwd())
    names = {"__name__": "__main__"}
    printed = None
    for block in blocks_of(page):
        if block.exemption:
            printed = None
        elif block.language == "output":
            _require_printed(block, printed)
        elif block.file_name:
            Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file_name).write_text(_offline(block.text))
        elif block.language == "python":
            printed = _run_python(block, names)
        elif block.language == "sh":
            printed = _run_shell(block)
        elif block.language == "yaml":
            _run_config(block)


if __name__ == "__main__":
    page = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        run_page(page)
