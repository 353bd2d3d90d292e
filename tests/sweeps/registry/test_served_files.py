"""A server reads for its clients only beneath its `roots`. All places are this test's own."""

import base64
import glob
import http.server
import io
import json
import shutil
import threading
import zipfile
from pathlib import Path
from unittest import mock

import h5py
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from footage import write_video
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from robots import write_hdf5
from serving_cases import assert_lasting_names, assert_same_records, serving
from sweep_cases import family, served, sweep, tree, write_rows

import raydata
from raydata.cli.demo.data import write_episodes
from raydata.core.cluster.isolation import sharing_child
from raydata.core.io import storage
from raydata.kinds.tables.view import TableObjective
from raydata.tasks.objective import Objective

pytestmark = pytest.mark.slow
OUTSIDE = "leads outside of the places that this server may read"


def encoded(content):
    return base64.b64encode(content.read_bytes() if isinstance(content, Path) else content).decode()


class Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        is_late = site.asked.count(self.path) > site.redirects_after
        if self.path == "/public/busy.mp4":
            self.send_error(503)
        elif self.path in site.redirects and is_late:
            self.send_response(302)
            self.send_header("Location", site.redirects[self.path])
            self.end_headers()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def one_decoder():
    """For the sweeps and the user's own predictions. A server's thread starts its own."""
    with sharing_child():
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`public` will be the root. `public-not` starts with its name."""
    home = tmp_path_factory.mktemp("home")
    for folder in ("public", "private", "public-not"):
        (home / folder).mkdir()
    write_video(home / "public/a.mp4", count=8)
    for folder in ("private", "public-not"):
        shutil.copy(home / "public/a.mp4", home / folder)
    (home / "public/link.mp4").symlink_to(home / "private/a.mp4")
    (home / "public/same.mp4").symlink_to("a.mp4")
    (home / "public/door").symlink_to(home / "private")
    (home / "public/frames").mkdir()
    (home / "public/frames/1.png").symlink_to(home / "private/a.mp4")
    return home


@pytest.fixture(scope="module")
def web_server(home):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = home
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def site(web_server):
    web_server.asked = []
    web_server.redirects = {}
    web_server.redirects_after = 0
    return web_server


@pytest.fixture(scope="module")
def video_out(home, tmp_path_factory):
    """Its index names videos by a template, so a request has three ways to give one."""
    folder = tmp_path_factory.mktemp("video")
    rows = ["name,label,part"]
    for number, part in enumerate(2 * ["train", "val", "test"]):
        shutil.copy(home / "public/a.mp4", home / f"public/{number}.mp4")
        rows.append(f"{number},{'ab'[number % 2]},{part}")
    (folder / "index.csv").write_text("\n".join(rows))
    data = {"kind": "video", "index_paths": folder / "index.csv", "size": [8, 8], "clip_len": 2}
    data |= {"video_root": home / "public", "path_template": "{name}.mp4"}
    data |= {"label_column": "label", "split_column": "part", "on_overlap": "keep"}
    space = {"c": family("raydata.models", "ClipClassifier")}
    sweep(data, folder / "out", space, epochs=1, global_batch_size=2, num_actors=0)
    return folder / "out"


@pytest.fixture(scope="module")
def videos(video_out, home, web_server):
    roots = [home / "public", f"{web_server.url}/public/", "s3://bucket/public"]
    with serving(served(video_out, model_config={"roots": roots})) as client:
        yield client


@pytest.fixture(scope="module")
def wanted(video_out, home):
    """The user's own process reads any path."""
    saved = raydata.load_model("m@staging", video_out)
    return saved.predict(home / "private/a.mp4").to_pylist()[0]


def test_a_video_model_takes_only_bytes_by_default(video_out, home, site, wanted):
    with serving(served(video_out)) as client:
        for row in ({"path": f"{home}/public/a.mp4"}, {"path": f"{site.url}/public/a.mp4"}):
            assert OUTSIDE in client.refusal([row])
        assert OUTSIDE in client.refusal([{"name": "a"}])
        answer = client.answer(f"video\n{encoded(home / 'public/a.mp4')}\n", "text/csv")
    assert_same_records(answer, [wanted | {"path": "0"}])
    assert not site.asked


def test_paths_links_and_redirects_beneath_a_root_are_followed(videos, home, site, wanted):
    site.redirects["/public/moved.mp4"] = "a.mp4"
    paths = [f"{home}/public/{name}" for name in ("a.mp4", "frames/../a.mp4", "same.mp4")]
    paths += [f"{site.url}/public/a.mp4", f"{site.url}/public/moved.mp4"]
    answer = videos.answer([{"path": path} for path in paths])
    assert_same_records(answer, [wanted | {"path": path} for path in paths])


@pytest.mark.parametrize(
    "path",
    [
        "HOME/private/a.mp4",
        "HOME/private/absent.mp4",
        "HOME/public-not/a.mp4",
        "HOME/public/../private/a.mp4",
        "HOME/public/..\\private\\a.mp4",
        "HOME/public/link.mp4",
        "HOME/public/door/a.mp4",
        "HOME/public/frames",
        "HOME/public/a.mp4\0",
        "HOME/p*/a.mp4",
        "HOME/public/*/a.mp4",
        "file://HOME/private/a.mp4",
        "URL/private/a.mp4",
        "URL/public-not/a.mp4",
        "URL/public/../private/a.mp4",
        "URL/public/%2e%2e/private/a.mp4",
        "URL/public/..%2fprivate/a.mp4",
        "URL/public/%252e%252e/private/a.mp4",
        "URL/public/..;/private/a.mp4",
        "s3://bucket/public/a.mp4?endpoint_override=URL",
    ],
)
def test_no_path_leads_out_of_the_roots(videos, home, site, path):
    path = path.replace("HOME", str(home)).replace("URL", site.url)
    assert OUTSIDE in videos.refusal([{"path": path}])
    assert not site.asked


def test_no_cell_of_a_template_leads_out(videos, home):
    for name in ("../private/a", f"{home}/private/a", "link"):
        assert OUTSIDE in videos.refusal([{"name": name}])


@pytest.mark.parametrize("answered_first", [0, 2], ids=["at once", "in the decoder's process"])
def test_no_redirect_leads_out(videos, site, answered_first):
    site.redirects["/public/a.mp4"] = "/private/a.mp4"
    site.redirects_after = answered_first
    assert OUTSIDE in videos.refusal([{"path": f"{site.url}/public/a.mp4"}])
    assert set(site.asked) == {"/public/a.mp4"}


def test_a_playlist_that_is_sent_as_a_video_opens_nothing(videos, home, site):
    padding = "#" * 5000
    playlists = [f"ffconcat version 1.0\nfile '{home}/private/a.mp4'\n{padding}\n"]
    for place in (home, site.url):
        segment = f"#EXTINF:1,\n{place}/private/a.mp4\n#EXT-X-ENDLIST"
        playlists.append(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{segment}\n{padding}\n")
    message = videos.refusal([{"video": encoded(text.encode())} for text in playlists])
    assert "None of the 3 inputs is usable" in message
    assert not site.asked


def test_a_missing_url_is_a_bad_request_and_an_outage_is_not(videos, site, monkeypatch):
    assert "missing" in videos.refusal([{"path": f"{site.url}/public/absent.mp4"}])
    assert "Give each row a `path`" in videos.refusal([{"path": None}])
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", ())
    rows = [{"path": f"{site.url}/public/busy.mp4"}]
    assert videos.post({"dataframe_records": rows}).status_code == 503


@pytest.fixture(scope="module")
def robot(home):
    return Path(write_episodes(str(home / "public/robot"), 12))


@pytest.fixture(scope="module")
def mix_out(robot, tmp_path_factory):
    """A mix is served as its first source is."""
    out = tmp_path_factory.mktemp("mix")
    source = {"kind": "episodes", "path": robot, "size": [8, 8]}
    data = {"kind": "mix", "sources": {"robot": source}}
    space = {"b": family("raydata.models", "BehaviourCloning")}
    sweep(data, out, space, epochs=1, global_batch_size=64, num_actors=0)
    return out


@pytest.fixture(scope="module")
def episodes(mix_out, home):
    with serving(served(mix_out, model_config={"roots": [home / "public"]})) as client:
        yield client


def test_saved_models_of_videos_and_episodes_name_nothing_by_its_module(video_out, mix_out):
    for out in (video_out, mix_out):
        assert_lasting_names(raydata.load_model("m@staging", out))


def zipped(folder):
    return Path(shutil.make_archive(f"{folder}-sent", "zip", folder.parent, folder.name))


def test_a_dataset_is_sent_as_a_zip_or_named_beneath_a_root(episodes, mix_out, robot):
    wanted = raydata.load_model("m@staging", mix_out).predict(robot).to_pylist()
    assert episodes.answer([{"path": str(robot)}]) == wanted
    with serving(served(mix_out)) as client:
        assert OUTSIDE in client.refusal([{"path": str(robot)}])
        assert client.answer([{"file": encoded(zipped(robot))}]) == wanted


@pytest.mark.parametrize("key", ["data_path", "video_path"])
def test_no_metadata_of_a_dataset_leads_out(episodes, home, robot, key):
    private = shutil.copytree(robot, home / f"private/{key}")
    dataset = shutil.copytree(robot, home / f"public/{key}")
    info = json.loads((dataset / "meta/info.json").read_text())
    (dataset / "meta/info.json").write_text(json.dumps(info | {key: f"{private}/{info[key]}"}))
    assert OUTSIDE in episodes.refusal([{"path": str(dataset)}])
    assert OUTSIDE in episodes.refusal([{"file": encoded(zipped(dataset))}])


def test_no_link_in_an_hdf5_file_leads_out(episodes, home):
    private = write_hdf5(home / "private/demos.hdf5")
    with h5py.File(path := home / "public/linked.hdf5", "w") as file:
        file["data"] = h5py.ExternalLink(str(private), "data")
    for row in ({"path": str(path)}, {"file": encoded(path)}):
        assert "is a link to" in episodes.refusal([row])
    assert OUTSIDE in episodes.refusal([{"path": f"{home}/public/**/*.hdf5"}])


def test_a_zip_writes_nothing_outside_and_may_not_expand_without_limit(episodes, home):
    def sent(name, content):
        with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, content)
        return [{"file": encoded(stream.getvalue())}]

    for name in (f"{home}/written", f"{'../' * 9}{home}/written"):
        assert "holds no episodes" in episodes.refusal(sent(name, b"x"))
    assert not (home / "written").exists()
    assert "more than 100 times" in episodes.refusal(sent("zeros", bytes(65 << 20)))
    assert "cannot be unpacked" in episodes.refusal([{"file": encoded(b"PK and no more")}])


def test_a_version_that_was_saved_without_roots_is_confined_too(
    mix_out, robot, home, tmp_path, monkeypatch
):
    for name, content in raydata.load_model("m@staging", mix_out).files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    facts = yaml.safe_load((tmp_path / "MLmodel").read_text())
    del facts["flavors"]["python_function"]["config"]
    facts["signature"]["inputs"] = '[{"type": "string", "name": "path", "required": true}]'
    (tmp_path / "MLmodel").write_text(yaml.safe_dump(facts))
    model = pyfunc.load_model(str(tmp_path))
    with pytest.raises(MlflowException, match=OUTSIDE):
        model.predict({"path": str(robot)})
    sent = model.predict({"file": zipped(robot).read_bytes()})
    monkeypatch.setenv("MLFLOW_PYFUNC_INFERENCE_CONFIG", json.dumps({"roots": [str(robot)]}))
    pd.testing.assert_frame_equal(
        pyfunc.load_model(str(tmp_path)).predict({"path": str(robot)}), sent
    )


def count_lines(self, trained, path, job):
    """As another package might, without raydata's storage."""

    def work(name):
        return pa.table({"prediction": [len(Path(name).read_text().splitlines())]})

    return work, glob.glob(path)


def test_a_kind_that_opens_files_by_itself_is_confined_too(tmp_path):
    for folder in ("public/plain", "public/linked", "private"):
        (tmp_path / folder).mkdir(parents=True)
    data = write_rows(tmp_path / "private/rows.csv")
    (tmp_path / "public/plain/a.txt").write_text("a\nb\n")
    (tmp_path / "public/linked/a.txt").symlink_to(data["path"])
    defaults = {name: getattr(Objective, name) for name in ("request_columns", "predict_request")}
    with mock.patch.multiple(
        TableObjective, takes_rows=False, plan_predictions=count_lines, **defaults
    ):
        sweep(data, tmp_path / "out", {"t": tree()})
        model = served(tmp_path / "out", model_config={"roots": [tmp_path / "public"]})
        for row in ({"path": f"{tmp_path}/public/plain/*.txt"}, {"file": b"a\nb\n"}):
            assert model.predict(row)["prediction"].tolist() == [2]
        for name in ("private/rows.csv", "public/linked/a.txt", "public/l*/*.txt"):
            with pytest.raises(MlflowException, match=OUTSIDE):
                model.predict({"path": f"{tmp_path}/{name}"})
        with pytest.raises(raydata.ConfigError, match="Give a list"):
            served(tmp_path / "out", model_config={"roots": "/"})
