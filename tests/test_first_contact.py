"""`raydata init`, and the page that every run writes."""

import base64
import io
import json
import sys
from html.parser import HTMLParser

import av
import pytest
from footage import write_video
from helpers import cli, epoch, ingest
from kind_cases import KINDS

import raydata
from raydata import report
from raydata.cli.demo.data import write_files
from raydata.cli.first_config import write_config


def started(path, folder, *answers, kind=None):
    write_config(str(path), str(folder / "first.yaml"), answers, kind)
    data = ingest(folder / "first.yaml", folder / "store")
    assert epoch(data, 2048 if data.kind != "video" else 4, drop_last=False)
    return data


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"video", "raw clips"}))
def test_init_recognises_each_kind_and_its_config_works(kind, tmp_path):
    path = next(iter(write_files(str(tmp_path / "my data: #1"))[kind].values()))
    assert started(path, tmp_path).kind == kind


#: Every public dataset, but for two indexes whose videos are not among the files: ActivityNet's,
#: and `test_webvid.csv`, whose rows are URLs that a test must not fetch.
PUBLIC = [
    ("video", "video", 14),
    ("video-sets/return_all_test.tar", "video", 3),
    ("video-sets/mmaction2/imgs", "video", 1),
    ("video-sets/mmaction2/rawframe_test_list.txt", "video", 2),
    ("video-sets/mmaction2/rawframe_test_list_with_offset.txt", "video", 2),
    ("video-sets/EPIC_100_validation.csv", "table", 200),  # no videos lie beside these two
    ("robot/pusht.zarr", "episodes", 1133),
    ("robot/lerobot_g1", "episodes", 736),
    ("robot/rlds_bridge", "episodes", 250),
    ("tabular/titanic_train.csv", "table", 891),
    ("tabular", "table", 32561 + 16281),  # Adult's two splits
    ("interactions/s3rec", "sequences", 22363),
    ("interactions/s3rec/Beauty_item2attributes.json", "items", 12101),
    ("interactions/ml-latest-small", "sequences", 610),
    ("interactions/ml-latest-small/movies.csv", "items", 9742),
    ("interactions/ml-latest-small/tags.csv", "sequences", 50),
    ("graph/cora", "graph", 2708),
    ("graph/decagon", "graph", 3932),
    ("graph/snap", "graph", 22470),
    ("graph/snap/email-Eu-core.txt", "graph", 1005),
    ("graph/UMLS", "relations", 6529),
    ("graph/WN18RR", "relations", 93003),
    ("tfrecord/mnist.tfrecord", "table", 1000),
    ("tfrecord/next_page.tfrecord.gz", "table", 100),
    ("tfrecord/taxi", "table", 2478),
    ("tfrecord/tfx_sequence_example.gz", "table", 4050),  # 450 records lack the target
]


@pytest.mark.slow
@pytest.mark.usefixtures("spare_decoder", "no_report_page")
@pytest.mark.parametrize(("path", "kind", "rows"), PUBLIC)
def test_init_on_public_files(path, kind, rows, public, tmp_path):
    write_config(str(public / path), str(tmp_path / "first.yaml"))
    data = ingest(tmp_path / "first.yaml", tmp_path / "store")
    assert (data.kind, data.report["rows"]) == (kind, rows)
    for split in data.splits:
        with raydata.Loader(data, 2, split=split, num_actors=0, drop_last=False) as loader:
            assert next(iter(loader)) is not None


def test_init_does_not_train_on_a_public_list_of_held_out_rows(public, tmp_path):
    with pytest.raises(raydata.InputError, match="no row is in train"):
        write_config(str(public / "video-sets/kinetics-400_val.csv"), str(tmp_path / "first.yaml"))


def test_init_refuses_public_records_that_are_no_examples(public, tmp_path):
    with pytest.raises(raydata.InputError, match="not an Example or a SequenceExample"):
        write_config(str(public / "tfrecord/train_elwc.tfrecord"), str(tmp_path / "first.yaml"))


@pytest.mark.parametrize(
    ("header", "row", "kind"),
    [
        ("source,target,weight", "{0},{1},0.5", "graph"),
        ("age,source,visits,target", "{0},web,{1},1", "table"),
        ("customer_id,product,signup_date,spend,label", "{0},p,2024-01-31,{1},1", "table"),
        ("text,label", "review number {0},1", "items"),
    ],
)
def test_init_is_not_misled_by_names_and_a_store_is_not_its_own_input(header, row, kind, tmp_path):
    (tmp_path / "a.csv").write_text(
        "\n".join([header, *(row.format(n, n * n % 37) for n in range(60))])
    )
    data = started(tmp_path, tmp_path)
    assert data.kind == kind
    assert ingest(tmp_path / "first.yaml", tmp_path / "store").fingerprint == data.fingerprint


@pytest.mark.slow
def test_init_reads_an_index_keeps_paths_relative_and_overwrites_nothing(tmp_path):
    write_video(tmp_path / "clips/a b.mp4")
    (tmp_path / "clips/list.txt").write_text("a b.mp4 3\n")
    assert cli("init", "clips/list.txt", cwd=tmp_path).returncode == 0
    assert "index_paths: [clips/list.txt]" in (tmp_path / "raydata.yaml").read_text()
    assert ingest(tmp_path / "raydata.yaml", tmp_path / "store").report["rows"] == 1
    assert "exists already" in cli("init", "clips", cwd=tmp_path).stderr


PAIRS = "".join(f"{user} {100 * user - n}\n" for user in (1, 2) for n in range(12))
EDGES_WITH_TIMES = ",u,i,ts,label,idx\n0,1,8,0.0,0,1\n1,2,9,5.0,0,2\n2,1,9,7.0,0,3\n"
TYPED_HEADER = "head_id:token\trelation_id:token\ttail_id:token\n"
TYPED_ROWS = "".join(f"n{n}\tp\tn{n + 1}\n" for n in range(90))
MATRIX = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    ("text", "kind", "rows"),
    [
        ("source,target\n1,2.0\n2,3.0\n3,1.0\n", "graph", 3),
        ("source,target\nd0,g0\nd0,g1\nd1,g1\n", "graph", 4),
        ("% asym positive\n1\t2 1 101\n2\t3 1 102\n3\t4 1 103\n", "graph", 4),
        ("% bip unweighted\n1 1\n1 2\n2 2\n2 3\n", "graph", 5),
        (MATRIX + "3 3 3\n1 2 0.5\n2 3 1.5\n3 1 2.5\n", "graph", 3),
        (MATRIX + "2 3 3\n1 2 0.5\n2 3 1.5\n1 1 2.5\n", "graph", 5),
        (EDGES_WITH_TIMES, "graph", 4),
        (TYPED_HEADER + TYPED_ROWS, "relations", 90),
        (PAIRS, "sequences", 2),
    ],
    ids=range(9),
)
def test_init_knows_layouts_in_common_use(text, kind, rows, tmp_path):
    (tmp_path / "data.txt").write_text(text)
    data = started(tmp_path / "data.txt", tmp_path)
    assert (data.kind, data.report["rows"]) == (kind, rows)


def test_init_asks_a_question_whose_answer_works(tmp_path):
    path = tmp_path / "train2id.txt"
    path.write_text("30\n" + "".join(f"{n} {n + 1} {n % 2}\n" for n in range(30)))
    with pytest.raises(raydata.InputError, match=r"text\.skip_rows=1"):
        started(path, tmp_path)
    data = started(path, tmp_path, "text.skip_rows=1", "text.columns=[head, tail, relation]")
    assert (data.report["counts"]["nodes"], data.report["counts"]["relations"]) == (31, 2)


ROWS = "".join(f"{n / 2},{n % 2}\n" for n in range(40))


@pytest.mark.parametrize(
    ("files", "said", "splits"),
    [
        ({"a.csv": f"x,y\n{ROWS}unknown,1\n"}, "'unknown' is not a number", {"train": 41}),
        ({"a.csv": f"x,y\nkg,flag\n{ROWS}"}, "holds units", {"train": 40}),
        ({"a.csv": f"x,y\n{ROWS}Total,7\n"}, "totals: true", {"train": 40}),
        (
            {"train.csv": f"x,y\n{ROWS}", "test.csv": "x,y\n3,0\n#DIV/0!,1\n"},
            "#DIV/0!",
            {"train": 40, "test": 2},
        ),
        (
            {"train.csv": f"x,y\n{ROWS}", "test.csv": "x,y\n99,0\n", "stores.csv": "a\n1\n"},
            "Only the named splits are read",
            {"train": 40, "test": 1},
        ),
        (
            {"train.csv": f"x,y\n{ROWS}", "test.csv": "x\n" + "1.5\n" * 99},
            "test.csv has other columns",
            {"train": 40},
        ),
        (
            {"log.csv": "user,item,time,stage\n1,5,1,train\n1,6,2,train\n1,7,3,test\n"},
            "split_column: stage",
            {"train": 1, "test": 1},
        ),
    ],
    ids=range(7),
)
def test_init_settles_doubts_in_the_config_and_says_so(files, said, splits, tmp_path):
    raw = tmp_path / "raw"
    raw.mkdir()
    for name, text in files.items():
        (raw / name).write_text(text)
    assert started(raw, tmp_path).splits == splits
    assert said in (tmp_path / "first.yaml").read_text()


def test_init_knows_a_log_with_a_header_of_two_rows(tmp_path):
    rows = "".join(f"u{day % 2},i{day},2024-01-{day}\n" for day in range(10, 20))
    (tmp_path / "log.csv").write_text(f"user,item,timestamp\nWho,What,UTC\n{rows}")
    data = started(tmp_path / "log.csv", tmp_path)
    assert (data.report["counts"]["users"], data.report["counts"]["events"]) == (2, 10)


def test_init_makes_no_categories_of_amounts(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f"x,y\n{ROWS}about 7,1\n")
    with pytest.raises(raydata.InputError, match="'about 7' is not a number"):
        started(path, tmp_path)
    assert started(path, tmp_path, "text.na_values=[about 7]").splits == {"train": 41}
    path.write_text("doors,y\n" + "2,0\n3,1\n4,0\n" * 9 + "5 or more,1\n")
    (tmp_path / "first.yaml").unlink()
    assert started(path, tmp_path).head(28)["doors"][-1].as_py() == "5 or more"


def test_init_names_a_rival_kind_and_takes_it_when_told(tmp_path):
    path = tmp_path / "pairs.txt"
    path.write_text(PAIRS + "3 1\n")
    assert "try --kind sequences" in write_config(str(path), str(tmp_path / "guess.yaml"))
    with pytest.raises(raydata.InputError, match="does not look like `kind: video`"):
        started(path, tmp_path, kind="video")
    assert started(path, tmp_path, kind="sequences").kind == "sequences"


def test_init_takes_the_indexes_that_lie_beside_videos(tmp_path):
    for name in ("train", "val"):
        (tmp_path / f"{name}.mp4").touch()
        (tmp_path / f"{name}.txt").write_text(f"{name}.mp4 1\n")
    told = write_config(str(tmp_path), str(tmp_path / "first.yaml"))
    assert f"\nindex_paths: [{tmp_path}/train.txt]\nval_index_paths: [{tmp_path}/val.txt]" in told


def test_the_work_of_init_grows_linearly_with_the_keys(tmp_path):
    def calls(keys):
        path = tmp_path / f"{keys}.jsonl"
        count = 0
        path.write_text(json.dumps({f"key{n}": n for n in range(keys)}) + "\n")

        def on_call(*_):
            nonlocal count
            count += 1

        sys.setprofile(on_call)
        try:
            write_config(str(path), str(tmp_path / f"{keys}.yaml"))
        finally:
            sys.setprofile(None)
        return count

    calls(1)  # imports
    few = calls(100)
    more = calls(200)
    most = calls(400)
    assert most - more < 2.2 * (more - few)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


HOSTILE = "<script>alert(1)<i onload=x>\"'&amp;"


@pytest.mark.slow
def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    write_video(tmp_path / f"raw/{HOSTILE}/{HOSTILE}.mp4")
    write_video(tmp_path / "raw/plain/a.mp4")
    (tmp_path / f"raw/plain/{HOSTILE}.mp4").touch()
    config = {"kind": "video", "index_paths": tmp_path / "raw", "size": [32, 48]}
    ingest(config | {"max_bad_fraction": 0.5}, tmp_path / "out")
    page = Page((tmp_path / "out/report.html").read_text())
    assert page.text.count(HOSTILE) == 6  # two of them where the layout's guess is shown
    assert "empty: 1" in page.text
    assert not [
        tag for tag, attributes in page.tags if tag in ("script", "link") or "onload" in attributes
    ]
    sources = [attributes["src"].split(",") for _, attributes in page.tags if "src" in attributes]
    assert [head for head, _ in sources] == ["data:image/jpeg;base64"] * 2
    picture = next(av.open(io.BytesIO(base64.b64decode(sources[0][1]))).decode())
    assert (picture.height, picture.width) == (72, 4 * 108)


@pytest.mark.parametrize(
    ("kind", "title"),
    [("sequences", "Popularity"), ("graph", "Edges between parts"), ("relations", "Largest")],
)
def test_each_kind_shows_its_figures(kind, title, tmp_path):
    (tmp_path / "raw").mkdir()
    data = ingest(KINDS[kind].config(tmp_path / "raw"), tmp_path / "out")
    page = Page((tmp_path / "out/report.html").read_text())
    assert title in page.text
    cells = [
        int(attributes["title"])
        for tag, attributes in page.tags
        if tag == "td" and "title" in attributes
    ]
    assert sum(cells) == data.report["counts"].get("edges", 0)


@pytest.mark.slow
def test_a_failed_run_has_a_page_too(tmp_path):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "a.yaml").write_text("kind: video\nindex_paths: a.mp4\nsize: [8, 8]")
    assert cli("ingest", "a.yaml", "--out", "out", cwd=tmp_path).returncode == 1
    text = (tmp_path / "out/report.html").read_text()
    assert "None of the 1 inputs is usable" in Page(text).text
    assert text == report.render(json.loads((tmp_path / "out/report.json").read_text()), [])


def test_the_page_shows_guesses_as_text_and_an_older_report_has_none(tmp_path):
    ingest_report = ingest(KINDS["table"].config(tmp_path), tmp_path / "out").report
    page = Page(report.render(ingest_report | {"guesses": [HOSTILE]}, []))
    assert f"How the inputs were read{HOSTILE}" in page.text
    del ingest_report["guesses"]
    assert "How the inputs were read" not in report.render(ingest_report, [])


RING = [(n, (n + step) % 40) for n in range(40) for step in (1, 2)]


@pytest.mark.parametrize(
    ("header", "pairs", "said", "nodes"),
    [
        ("source,target", RING, "stored one way", 40),
        ("source,target", RING + [pair[::-1] for pair in RING], "edges: /", 40),
        ("userId,movieId", RING, "two types of node: by the columns' names", 80),
        ("source,target", [(f"d{a}", f"g{b}") for a, b in RING], "no id is in both", 80),
    ],
    ids=range(4),
)
def test_init_notices_edges_stored_one_way_or_between_two_types(
    header, pairs, said, nodes, tmp_path
):
    (tmp_path / "e.csv").write_text("\n".join([header, *(f"{a},{b}" for a, b in pairs)]))
    report = started(tmp_path / "e.csv", tmp_path).report
    assert said in (tmp_path / "first.yaml").read_text()
    assert (report["counts"]["nodes"], report["counts"]["edges"]) == (nodes, 160)
    assert report["warnings"] == []
