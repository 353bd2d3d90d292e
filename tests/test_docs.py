import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli

from raydata import api, reference
from raydata.core.config import RawConfig
from raydata.core.yaml_text import parse_yaml

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def test_the_demo_runs_and_then_the_readmes_example_does_as_typed(tmp_path):
    demo = cli("demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert "the same bytes as an undisturbed run" in demo.stdout
    command = [sys.executable, "-c", blocks(ROOT / "README.md", "python")[0]]
    example = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert example.returncode == 0, example.stderr
    assert example.stdout.count("[8, 16, 64, 96, 3]") == 6
    assert "Traceback" not in demo.stderr + example.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_are_valid_and_links_lead_somewhere(page):
    for text in blocks(page, "yaml"):
        raw = RawConfig(*parse_yaml(text, page.name)[:1])
        assert raw.build(api.kind_of(raw).config_type).kind == raw.values["kind"]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_page_of_options_is_current():
    assert (ROOT / "docs/options.md").read_text() == reference.render()
