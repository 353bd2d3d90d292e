"""An event log in Parquet to ordered histories under dense item numbers, beside DuckDB."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import raydata
from benchmarks import harness
from benchmarks.harness import CORES, Result, Rows, Session, fresh

DAYS = 20
EVENTS = 100_000_000
USERS = 5_000_000
ITEMS = 500_000
FOLDER = harness.WORK / "events"
#: What DuckDB collects for each event, and how it gets the item and the time back from that.
ELEMENTS = {
    "structs": ("{'time': time, 'number': number}", "x.number", "x.time"),
    "packed": ("time << 20 | number", "(x & 1048575)::int", "(x >> 20)::int"),
}
#: Its lists cannot spill, so in bounded memory it takes the users in several passes.
RECIPES = [[element, passes] for element in ELEMENTS for passes in (1, 4)]


def day_of_events(day: int, count: int) -> pa.Table:
    """Users and items by power laws, with sparse ids, in order of time."""
    rng = np.random.default_rng(day)
    columns = {
        "user": (USERS * rng.random(count) ** 2).astype(np.int64) * 7,
        "item": (ITEMS * rng.random(count) ** 3).astype(np.int64) * 13,
        "time": 1_700_000_000 + 86_400 * day + np.sort(rng.integers(86_400, size=count)),
    }
    return pa.table(columns)


def prepare() -> None:
    FOLDER.mkdir(exist_ok=True)
    for day in range(DAYS):
        parquet.write_table(day_of_events(day, EVENTS // DAYS), FOLDER / f"{day:02}.parquet")


def config(folder: Path) -> dict[str, object]:
    return {
        "kind": "sequences",
        "data_folder": folder,
        "user_id_field": "user",
        "events": {"item_field": "item", "time_field": "time"},
        "min_sequence_length": 1,
    }


def ours() -> Result:
    first = harness.start_ray()
    with harness.scratch_folder() as out, harness.PeakMemory() as memory:
        report = raydata.ingest(config(FOLDER), out, progress=False).report
    seconds = report["seconds"]
    result = {"rate": EVENTS / seconds["total"] / 1e6, "first": first, "users": report["rows"]}
    return result | {"net_mb": memory.net, "stages": seconds}


def duckdb(element: str, passes: int, days: str = "*") -> Result:
    import duckdb as library

    packed, item, moment = ELEMENTS[element]
    with harness.scratch_folder() as out, harness.PeakMemory() as memory:
        start = time.perf_counter()
        users = 0
        settings = {"threads": CORES, "preserve_insertion_order": False, "temp_directory": str(out)}
        database = library.connect(config=settings | {"autoinstall_known_extensions": False})
        database.read_parquet(f"{FOLDER}/{days}.parquet").create_view("events")
        database.execute(
            "create table items as select item, row_number() over (order by item)::int as number "
            "from (select distinct item from events)"
        )
        for number in range(passes):
            query = (
                f"copy (select user, list_transform(own, lambda x: {item}) as items, "
                f"list_transform(own, lambda x: {moment}) as times from (select user, "
                f"list_sort(list({packed})) as own from events join items using (item) "
                f"where hash(user) % {passes} = {number} group by user)) "
                "to ? (format parquet, compression uncompressed)"
            )
            users += database.execute(query, [f"{out}/{number}.parquet"]).fetchall()[0][0]
        seconds = time.perf_counter() - start
    return {"rate": EVENTS / seconds / 1e6, "users": users, "net_mb": memory.net}


def search(session: Session) -> Any:
    def trial(recipes: list[Any]) -> list[float]:
        return [fresh(duckdb, *recipe, "0[0-4]")["rate"] for recipe in recipes]

    return session.best("DuckDB", RECIPES, trial)


def run(session: Session) -> Rows:
    contenders = session.ours(ours)
    if session.peers:
        element, _ = search(session)
        for title, passes in {"one pass": 1, "four passes": 4}.items():
            contenders[f"DuckDB ({element}, {title})"] = partial(fresh, duckdb, element, passes)
    results = session.alternate(contenders, {})
    assert len({runs[0]["users"] for runs in results.values()}) == 1, "the histories differ"
    memory = [[name, harness.spread(runs, "net_mb", 0)] for name, runs in results.items()]
    harness.print_table(["Tool", "Peak MB"], memory)
    return harness.rows_of("Grouping events, M events/s", results, 2)
