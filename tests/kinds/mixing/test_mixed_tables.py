"""Tables fit their own preprocessing, and a mix never gives one number two meanings."""

import numpy as np
import pytest
from helpers import epoch, ingest

import raydata

pytestmark = pytest.mark.usefixtures("no_report_page")


def table(folder, cities, **options):
    """The feature `x` is the length of the row's city."""
    folder.mkdir(exist_ok=True)
    rows = [f"{len(city)},{city},{label}" for city in cities for label in (0, 1)]
    (folder / "rows.csv").write_text("\n".join(["x,city,y", *rows]))
    config = {"kind": "table", "path": folder / "rows.csv", "target": "y", **options}
    return ingest(config, folder / "store")


def numbers_by_length(data, key):
    (batch,) = epoch(data, data.splits["train"])
    pairs = zip(batch["features"][:, 0].tolist(), batch[key][:, -1].tolist(), strict=True)
    return sorted(set(pairs))


def test_a_category_that_one_table_has_is_named_and_hashing_mends_it(tmp_path):
    cities = {"a": ["Bern", "Paris"], "b": ["Bern", "Paris", "Zagreb"]}
    with pytest.raises(raydata.ConfigError, match="'city' is missing in a and 'Zagreb' in b"):
        raydata.mix({name: table(tmp_path / name, cities[name]) for name in cities})
    hashed = {
        name: table(tmp_path / name, cities[name], id_columns={"city": 1000}) for name in cities
    }
    pairs = numbers_by_length(raydata.mix(hashed), "ids")
    assert [length for length, _ in pairs] == [4, 5, 6]
    assert len({number for _, number in pairs}) == 3


def test_ordinal_codes_are_mixed_only_if_they_mean_the_same(tmp_path):
    first = table(tmp_path / "a", ["Bern", "Paris"], encoding="ordinal")
    longer = table(tmp_path / "b", ["Bern", "Paris", "Zagreb"], encoding="ordinal")
    data = raydata.mix({"a": first, "b": longer})
    assert numbers_by_length(data, "features") == [(4, 0), (5, 1), (6, 2)]
    shifted = table(tmp_path / "c", ["Paris", "Zagreb"], encoding="ordinal")
    with pytest.raises(raydata.ConfigError, match="'city' is 'Bern' in a and 'Paris' in c"):
        raydata.mix({"a": first, "c": shifted})


def test_a_column_of_numbers_in_one_table_and_of_text_in_another_is_refused(tmp_path):
    words = table(tmp_path / "a", ["Bern", "Paris"], encoding="ordinal")
    numbers = table(tmp_path / "b", ["3011", "75001"], encoding="ordinal")
    with pytest.raises(raydata.ConfigError, match="'city' has categories in a and numbers in b"):
        raydata.mix({"a": words, "b": numbers})


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("x,day,y", "{0},2024010{0},0.5", "'day' has dates in a and numbers in b"),
        ("day,x,y", "2024-01-0{0},{0},0.5", "a and b have their columns in different orders"),
    ],
)
def test_columns_that_differ_in_type_or_order_are_named(tmp_path, header, row, message):
    def store(header, row, name, **options):
        rows = [row.format(day) for day in range(1, 5)]
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *rows]))
        config = {"kind": "table", "path": tmp_path / f"{name}.csv", "target": "y"}
        return ingest(config | {"allow_rounding": True}, tmp_path / name, **options)

    usual = ("x,day,y", "{0},2024-01-0{0},0.5")
    first = store(*usual, "a")
    with pytest.raises(raydata.ConfigError, match=message):
        raydata.mix({"a": first, "b": store(header, row, "b")})
    assert raydata.mix({"a": first, "b": store(*usual, "b", fresh=True)}).splits == {"train": 8}


def test_ids_in_other_buckets_are_refused_by_their_option(tmp_path):
    stores = {
        name: table(tmp_path / name, ["Bern", "Paris"], id_columns={"city": buckets})
        for name, buckets in (("a", 50), ("b", 70))
    }
    with pytest.raises(raydata.ConfigError, match="a and b number their `id_columns` differently"):
        raydata.mix(stores)


def readings(folder, name, start, count=8, **options):
    """The config of `count` whole numbers from `start` on, whose target says which one each is."""
    rows = [f"{start + step},{step + 0.5}" for step in range(count)]
    (folder / f"{name}.csv").write_text("\n".join(["x,y", *rows, ",-0.5"]))
    return {"kind": "table", "path": folder / f"{name}.csv", "target": "y", **options}


def stores_of(folder, **configs):
    return {name: ingest(config, folder / name) for name, config in configs.items()}


def features_of(source, batches):
    """That of the missing value, and then the others in their order."""
    rows = set()
    for batch in batches:
        columns = (batch["source"], batch["target"].tolist(), batch["features"][:, 0].tolist())
        rows |= {row[1:] for row in zip(*columns, strict=True) if row[0] == source}
    return [feature for _, feature in sorted(rows)]


@pytest.mark.parametrize(
    ("start", "normalize", "offset", "scale"),
    [
        (10, False, 0, 1),
        (1_700_000_000, False, 1_700_000_004, 1),  # which float32 holds only when it is centred
        (10, "minmax", 10, 7),
        (10, "standard", 13.5, np.arange(8).std()),
    ],
)
def test_a_value_is_the_same_feature_in_every_table(tmp_path, start, normalize, offset, scale):
    sources = {
        "early": readings(tmp_path, "early", start, normalize=normalize),
        "late": readings(tmp_path, "late", start + 100, normalize=normalize),
    }
    stored = ingest({"kind": "mix", "sources": sources}, tmp_path / "mix")
    stores = stores_of(tmp_path, **sources)
    inner = raydata.mix({"rows": stores["late"]})
    nested = raydata.mix(stores | {"late": inner}, drop_keys=["source"])
    values = np.array([start + 3.5, *range(start + 100, start + 108)])
    for data in (raydata.open(stored.uri), raydata.mix(stores), nested):
        assert features_of("late", epoch(data, 18)) == pytest.approx((values - offset) / scale)


def test_a_table_with_another_normalize_keeps_its_scaling(tmp_path):
    raw = readings(tmp_path, "raw", 10, normalize=True)
    data = raydata.mix(stores_of(tmp_path, raw=raw, ready=readings(tmp_path, "ready", 0)))
    assert features_of("ready", epoch(data, 18)) == [3.5, *range(8)]


def test_a_table_that_joins_a_run_takes_the_scaling_of_that_run(tmp_path):
    stores = stores_of(tmp_path, early=readings(tmp_path, "early", 10, normalize=True))
    state = raydata.Loader(raydata.mix(stores), 1, num_actors=0).state_dict()
    late = readings(tmp_path, "late", 17, normalize=True)
    longer = readings(tmp_path, "early", 10, count=15, normalize=True)
    data = raydata.mix(stores_of(tmp_path, late=late, early=longer))
    with raydata.Loader(data, 1, num_actors=0, on_change="continue") as loader:
        loader.load_state_dict(state)
        features = features_of("late", [*loader, *loader])
    assert features == pytest.approx([0.5, *(np.arange(7, 15) / 7)])


def test_a_released_state_goes_on_with_each_table_scaled_by_itself(tmp_path):
    early = readings(tmp_path, "early", 10, normalize=True)
    late = readings(tmp_path, "late", 110, normalize=True)
    data = raydata.mix(stores_of(tmp_path, early=early, late=late))
    state = raydata.Loader(data, 18, num_actors=0).state_dict()
    del state["data"]  # which a released state lacks
    for _ in range(2):  # and so does the state that follows from it
        with raydata.Loader(data, 18, num_actors=0) as loader:
            loader.load_state_dict(state)
            assert features_of("late", loader) == pytest.approx([0.5, *(np.arange(8) / 7)])
            state = loader.state_dict()


@pytest.mark.parametrize(("first", "second", "fill"), [(False, None, 13.5), (True, "minmax", 0.5)])
def test_two_spellings_of_normalize_are_one_setting(tmp_path, first, second, fill):
    early = readings(tmp_path, "early", 10, normalize=first)
    late = readings(tmp_path, "late", 110, normalize=second)
    data = raydata.mix(stores_of(tmp_path, early=early, late=late))
    assert features_of("late", epoch(data, 18))[0] == fill
