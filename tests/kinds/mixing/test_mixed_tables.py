"""Tables number their own categories, and a mix never gives one number two meanings."""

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
