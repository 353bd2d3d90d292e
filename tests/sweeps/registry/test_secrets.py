"""A secret in a parameter reaches the model, and no file, notice or message."""

import functools
import json
import pickle

import pytest
from secret_models import Client, proof, scaled
from serving_cases import assert_lasting_names
from sklearn.pipeline import make_pipeline
from sweep_cases import family, served, sweep, tree, write_rows

import raydata
from raydata.core.config.fingerprints import identity
from raydata.core.config.parameters import protect
from raydata.core.io import secrets, storage
from raydata.sweeps.config import ModelFamily

KEY = "sk-4f9a1c"
PASSWORD = "pw-77c3e0"
URL = f"postgresql://me:{PASSWORD}@db.example/features"


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    """Each test is as a process of its own."""
    for name in ("_wanted", "_made_up", "_placeholders", "_secret_values"):
        monkeypatch.setattr(secrets, name, type(getattr(secrets, name))())


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "delete_folder", lambda _: None)  # scratch files count too
    return write_rows(tmp_path / "rows.csv")


def leaks(folder, *values):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [
        str(path.relative_to(folder))
        for path in files
        if any(value.encode() in path.read_bytes() for value in values)
    ]


def client(**grid):
    return family("secret_models", "Client", **grid)


def test_written_secrets_reach_the_model_and_are_stored_nowhere(rows, tmp_path, capfd, caplog):
    caplog.set_level("INFO", "raydata")
    headers = {"headers": {"X-Api-Key": "hd-51be02"}}
    space = {"client": client(api_key=KEY, url=URL, options=[headers], fault=[None, "raise"])}
    out = tmp_path / "out"
    config = {"name": "m", "data": rows, "model_search_space": space, "num_workers": 0}
    report = raydata.sweep(config, out)
    assert [trial["status"] for trial in report["trials"]] == ["done", "failed"]
    assert "may not use" in report["trials"][1]["error"]
    assert leaks(out, KEY, PASSWORD, "hd-51be02") == []
    told = json.dumps(report) + "".join(capfd.readouterr()) + caplog.text
    assert KEY not in told and PASSWORD not in told
    variables = {
        "RAYDATA_CLIENT_API_KEY": KEY,
        "RAYDATA_CLIENT_DB_EXAMPLE_PASSWORD": PASSWORD,
        "RAYDATA_CLIENT_X_API_KEY": "hd-51be02",
    }
    assert report["environment"] == list(variables)
    assert f"needs {', '.join(variables)}" in caplog.text

    model = raydata.load_model("m@staging", out).model
    assert (model.proof_, model.options) == (proof(f"{KEY} {URL}"), headers)
    secrets._made_up.clear()
    with pytest.raises(
        raydata.ConfigError, match=r"\$\{RAYDATA_CLIENT_API_KEY\}, which is not set"
    ):
        raydata.load_model("m@staging", out)


def test_a_model_takes_its_variables_from_the_process_that_loads_it(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE", KEY)
    monkeypatch.setenv("DATABASE", URL)
    out = tmp_path / "out"
    space = {"client": client(api_key="${SERVICE}", url="${DATABASE}?prompt=$${text}")}
    report = sweep(rows, out, space)
    assert report["best"]["params"]["api_key"] == "${SERVICE}"
    assert leaks(out, KEY, PASSWORD) == []

    monkeypatch.setenv("SERVICE", "sk-rotated-and-longer")
    model = served(out).get_raw_model()
    assert model.proof_ == proof(f"{KEY} {URL}?prompt=${{text}}")
    assert (model.api_key, model.header_) == (
        "sk-rotated-and-longer",
        "Bearer sk-rotated-and-longer",
    )
    monkeypatch.delenv("SERVICE")
    for attempt in (lambda: served(out), lambda: sweep(rows, out, space)):
        with pytest.raises(raydata.ConfigError, match=r"\$\{SERVICE\}, which is not set"):
            attempt()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_torch_model_and_its_transform_keep_no_secret(
    workers, rows, tmp_path, monkeypatch, request
):
    if workers:
        request.getfixturevalue("cluster")  # which is started without the variable
    monkeypatch.setenv("SERVICE", KEY)
    out = tmp_path / "out"
    grid = {"api_key": "${SERVICE}", "expected": proof(KEY), "fault": [None, "raise"]}
    transform = {"function": scaled, "password": PASSWORD, "expected": proof(PASSWORD)}
    options = {"transform": transform, "eval_transform": transform, "num_actors": workers}
    space = {"net": family("secret_models", "Net", **grid)}
    report = sweep(rows, out, space, epochs=1, num_workers=workers, **options)
    assert [trial["status"] for trial in report["trials"]] == ["done", "failed"]
    assert "${SERVICE} is refused" in report["trials"][1]["error"]
    assert leaks(out, KEY, PASSWORD) == []
    saved = raydata.load_model("m@staging", out)
    assert saved.model.header == f"Bearer {KEY}"
    assert_lasting_names(saved)
    raydata.predict(saved, rows["path"], tmp_path / "p.csv", num_actors=workers, progress=False)
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 401


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (client(api_key=KEY, fault="bytes"), "The model holds a secret"),
        (family("secret_models", "Hoarder", api_key=KEY), "A checkpoint holds a secret"),
    ],
    ids=["estimator", "state_dict"],
)
def test_a_model_that_cannot_be_saved_without_its_secret_is_not_saved(
    space, message, rows, tmp_path
):
    with pytest.raises(raydata.RaydataError, match=message):
        sweep(rows, tmp_path / "out", {"a": space}, epochs=1)
    assert leaks(tmp_path / "out", KEY) == []


def test_ordinary_parameters_are_untouched():
    params = {
        "max_tokens": "4096",
        "token_pattern": r"(?u)\b\w\w+\${2}",
        "pad_token": "<|reserved_special_token_0|>",
        "eos_token": "extra_id_99",
        "token": "[MASK]",
        "tokenizer": "bert-base-uncased",
        "key": "observation.images.camera_1",
        "sort_key": "user_id",
        "use_auth_token": True,
        "api_key": None,
        "password_file": "/run/password",
        "class_weight": {"password": 5, "secret": 2},
        "url": "https://host:8443/v1/a@b?max_tokens=5&sort_key=a",
        "prompt": "See http://host: or write to me@host, for $5 {each}",
        "steps": [make_pipeline(Client()), functools.partial(max, key=abs)],
    }
    assert protect(params, "Model") is params


@pytest.mark.parametrize(
    "value",
    [
        {"hf_token": KEY},
        {"token": KEY},
        {"slackToken": KEY},
        {"client__password": KEY},
        {"openai_key": f"{KEY}-" + "Ab3" * 8},
        {"auth": ("me", KEY)},
        {"credentials": {"id": KEY}},
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"url": f"https://{KEY}@host/a"},
        {"url": f"https://host/a?b=1&api_key={KEY}"},
        {"url": f"jdbc:mysql://me:a/b@{KEY}@host/a"},
        {"dsn": f"host=a password={KEY} port=1"},
        {"step": functools.partial(Client, api_key=KEY)},
        {"step": make_pipeline(Client(api_key=KEY))},
    ],
)
def test_a_secret_is_found_wherever_it_lies_and_keeps_its_value(value):
    protected = protect(value, "Model")
    assert KEY.encode() not in pickle.dumps(protected)
    assert KEY not in repr(protected)
    assert KEY.encode() in pickle.dumps(value)
    if "step" not in value:
        assert pickle.loads(pickle.dumps(protected)) == value


def test_an_estimator_that_is_built_already_is_searched_too():
    factory = ModelFamily(model_class=make_pipeline(Client(api_key=KEY))).model_class
    assert factory()[0].api_key == KEY
    assert KEY.encode() not in pickle.dumps(factory)


def test_two_secrets_under_one_name_stay_apart(monkeypatch):
    monkeypatch.setenv("RAYDATA_MODEL_API_KEY", "another")
    protected = protect({"api_key": [KEY, PASSWORD]}, "Model")
    assert pickle.loads(pickle.dumps(protected)) == {"api_key": [KEY, PASSWORD]}


def test_a_variable_makes_new_trials_unless_only_its_secret_changes(monkeypatch):
    def fingerprint(key, value):
        monkeypatch.setenv("VALUE", value)
        return identity(protect({key: "${VALUE}"}, "Model"))

    assert fingerprint("criterion", "gini") != fingerprint("criterion", "entropy")
    assert fingerprint("api_key", KEY) == fingerprint("api_key", PASSWORD)
    assert fingerprint("url", URL) == fingerprint("url", URL.replace(PASSWORD, KEY))
    assert fingerprint("url", URL) != fingerprint("url", f"{URL}2")


def test_a_mistaken_config_does_not_quote_its_secret(rows, tmp_path):
    for grid in ([{"api_key": KEY}], {"password": 20240229}):
        with pytest.raises(raydata.ConfigError) as refusal:
            sweep(rows, tmp_path / "out", {"a": tree() | {"search_grid": grid}})
        assert KEY not in str(refusal.value) and "20240229" not in str(refusal.value)
