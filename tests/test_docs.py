import inspect
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import manual
import pandas as pd
import pytest
from helpers import cli, ingest

import raydata
import raydata.ext
from raydata.core.config.base import RawConfig, read_config
from raydata.core.config.functions import load_function
from raydata.core.config.yaml_text import parse_yaml
from raydata.kinds.registry import KINDS, kind_of, objective_type
from raydata.sweeps.recipes import Recipe
from raydata.tasks.jobs import Job

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def runs_examples(page):
    blocks = manual.blocks_of(page)
    return any(block.language in manual.RUNNABLE and not block.exemption for block in blocks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(runs_examples, PAGES)], ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(page):
    done = subprocess.run([sys.executable, manual.__file__, page], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_on_the_site_and_the_tests_that_it_names_exist(page):
    assert f" {page.relative_to(ROOT)}\n" in (ROOT / "mkdocs.yml").read_text()
    for block in manual.blocks_of(page):
        if block.exemption and block.exemption.startswith("run by"):
            path, name = block.exemption.removeprefix("run by ").split("::")
            assert f"def {name}(" in (ROOT / path).read_text()


def test_an_example_that_prints_something_else_fails(tmp_path):
    (tmp_path / "a.md").write_text("```python\nprint(1 + 1)\n```\n\n```output\n3\n```\n")
    command = [sys.executable, manual.__file__, tmp_path / "a.md"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "but this is printed:\n2" in done.stderr


@pytest.mark.slow
def test_the_demo_runs(tmp_path):
    demo = cli("demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert "the same bytes as an undisturbed run" in demo.stdout
    assert "puts (0.1, 0.2) inside and (0.9, -0.9) outside" in demo.stdout
    assert "gives the arm 4 actions of 3 numbers" in demo.stdout
    assert {path.name for path in tmp_path.glob("raydata-demo/stores/*")} == set(KINDS)
    page = (tmp_path / "raydata-demo/sweep/report.html").read_text()
    assert "is promoted to circle@staging" in page
    assert page.count("<polyline") == 4
    assert "Traceback" not in demo.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_are_valid_and_links_lead_somewhere(page):
    for text in manual.texts_of(page, "yaml"):
        raw = RawConfig(*parse_yaml(text, page.name)[:1])
        if "model_search_space" in raw.values:
            data = raw.build(raydata.SweepConfig).data
            if isinstance(data, str):  # the file of another block
                continue
            raw = RawConfig(data)
        assert raw.build(kind_of(raw).config_type).kind == raw.values["kind"]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in map(anchor_of, headings)


def test_the_generated_pages_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    for page, render in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == render(), "Run `make reference`."


def test_the_help_cuts_off_no_commands_summary():
    done = cli("--help")
    assert done.returncode == 0 and "..." not in done.stdout.partition("Commands:")[2]


@pytest.mark.parametrize(("module", "page"), [(raydata, "api.md"), (raydata.ext, "api-ext.md")])
def test_every_public_name_is_in_the_reference(module, page):
    headings = re.findall(r"(?m)^### `(\w+)`$", (ROOT / "docs" / page).read_text())
    assert not set(module.__all__) - set(headings)


@pytest.mark.slow
def test_the_recommenders_page_runs_as_typed(public, tmp_path):
    """On the films that were rated most, and for a few epochs."""
    page = ROOT / "docs/recommenders.md"
    source = public / "interactions/ml-latest-small"
    ratings, movies = (pd.read_csv(source / f"{name}.csv") for name in ("ratings", "movies"))
    films = ratings["movieId"].value_counts().index[:400]
    ratings = ratings[ratings["movieId"].isin(films)]
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    movies[movies["movieId"].isin(films)].to_csv(tmp_path / "movies.csv", index=False)
    for name, text in zip(("movies", "films"), manual.texts_of(page, "yaml"), strict=True):
        text = text.replace("sentence-transformers/", f"{ROOT}/.models/")
        (tmp_path / f"{name}.yaml").write_text(text.replace("epochs: 30", "epochs: 4"))
    for line in manual.texts_of(page, "sh")[0].splitlines():
        done = cli(*line.split()[1:], cwd=tmp_path)
        assert done.returncode == 0 and "warning:" not in done.stderr, done.stderr
    recommended = pd.read_csv(tmp_path / "recommended.csv").rename(
        columns={"prediction": "movieId"}
    )
    assert (
        recommended.groupby("userId")["rank"].agg(list).tolist()
        == [[*range(1, 11)]] * ratings["userId"].nunique()
    )
    assert recommended["movieId"].isin(films).all() and recommended.merge(ratings).empty
    test = json.loads((tmp_path / "runs/films/report.json").read_text())["metrics"]["test"]
    assert 0.04 < test["recall@10"] < 0.5  # by chance 0.03

    # A store without semantic ids has the same test items, and so gives the model the same score.
    config = read_config(tmp_path / "films.yaml").values["data"] | {"semantic_id_map": None}
    saved = raydata.load_model("films@staging", tmp_path / "runs/films")
    objective = objective_type("sequences")(ingest(config, tmp_path / "plain"))
    assert objective.score(
        saved, "test", Job(str(tmp_path / "tmp"), 64, 0)
    ).metrics == pytest.approx(test, 1e-3)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tune/*.yaml")), ids=lambda path: path.name)
def test_the_ready_sweeps_fit_their_models(path):
    config = read_config(path).build(raydata.SweepConfig)
    data = RawConfig(config.data)
    data.build(kind_of(data).config_type)
    for family in config.model_search_space.values():
        recipe = Recipe(load_function(family.model_class), family.search_grid)
        assert recipe.model_params.keys() <= inspect.signature(recipe.factory).parameters.keys()
