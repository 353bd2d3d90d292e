"""One sweep, from the config to the notice."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Sequence
from typing import Any

from raydata import report as pages
from raydata.core.cluster import nodes, runtime
from raydata.core.config.base import ConfigSource, RawConfig, read_config
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, RaydataError, RunError, StorageError, suggest
from raydata.core.io import storage
from raydata.core.io.listing import MARKER
from raydata.core.io.secrets import redact
from raydata.core.progress import Progress
from raydata.core.store.base import FORMAT_VERSION
from raydata.core.store.ingestion import REPORT, claim, run_ingest
from raydata.core.store.shards import write_json
from raydata.kinds import objective_type
from raydata.objectives.base import LOWER_IS_BETTER
from raydata.sweeps import datasets, judging
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.notices import Notifier
from raydata.sweeps.recipes import BATCH_SIZE, Recipe
from raydata.sweeps.registry import saved
from raydata.sweeps.registry.client import Registry, registry_uri
from raydata.sweeps.search import tuning
from raydata.sweeps.search.budget import plan_budget
from raydata.sweeps.search.space import Choice, random_points
from raydata.sweeps.train.trials import Goal, Setting, Trial, plain


def run_sweep(
    source: ConfigSource, out: str | None, overrides: Sequence[str], progress: Progress
) -> dict[str, Any]:
    apart = isinstance(read_config(source).values.get("data"), str | os.PathLike)
    for_data = [one for one in overrides if apart and one.startswith("data.")]
    raw = read_config(source, [one for one in overrides if one not in for_data])
    config = raw.build(SweepConfig)
    sweep = _Sweep(config, storage.absolute(out or f"runs/{config.name}"), progress)
    try:
        sweep.run(raw, [one.removeprefix("data.") for one in for_data])
    except Exception as error:
        sweep.end(str(error) if isinstance(error, RaydataError) else repr(error))
        raise
    finally:
        if sweep.claimed:
            with contextlib.suppress(StorageError):
                storage.delete_folder(sweep.scratch)
    return sweep.end(None)


class _Sweep:
    def __init__(self, config: SweepConfig, out: str, progress: Progress) -> None:
        self.config, self.out, self.progress = config, out, progress
        self.notifier, self.claimed, self.started = Notifier(config.notify), False, time.monotonic()
        self.scratch = storage.join(out, "scratch", uuid.uuid4().hex[:8])
        self.report: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": "sweep"}
        self.report |= {"name": config.name, "rows": 0, "rejected": [], "warnings": []}
        self.report |= {"best": None, "metrics": {}, "trials": [], "gates": [], "promoted": False}

    def run(self, raw: RawConfig, data_overrides: list[str]) -> None:
        config, report, progress = self.config, self.report, self.progress
        kind, data_config = datasets.data_config(config, raw, data_overrides)
        factories = {n: load_function(f.model_class) for n, f in config.model_search_space.items()}
        any_torch = any(Recipe(factory, {}).is_torch for factory in factories.values())
        if config.cv_folds and any_torch:
            raise ConfigError("`cv_folds` is for estimators. With torch models, use `val_size`.")
        if not (config.registry_uri or storage.is_local(self.out)):
            raise ConfigError(f"SQLite cannot live on {self.out}. Set `registry_uri`.")
        runtime.ensure_ray()
        budget = plan_budget(config, any_torch, nodes.capacity())
        claim(self.out, "sweep")
        self.claimed = True
        nodes.require_shared([storage.join(self.out, MARKER)])
        given = raw.values.get("registry_uri")
        registry = Registry(
            registry_uri(config.registry_uri or self.out, getattr(given, "folder", None))
        )

        with progress.timed("ingest"):
            uri = config.store or storage.join(self.out, "store")
            data = run_ingest(
                kind,
                data_config,
                uri,
                num_actors=None,
                visible=progress.visible,
                publish=pages.publish,
            )
        report |= {key: data.report[key] for key in ("rows", "rejected", "splits", "warnings")}
        report |= {"store": data.uri, "fingerprint": data.fingerprint, "registry": registry.uri}
        datasets.require_splits(data, config)
        nodes.require_shared([storage.join(uri, MARKER)])
        data = saved.restore_store(uri, data.manifest, objective_type(data.kind)(data).carry(), {})
        shared = config.model_copy(update={"data": None, "notify": (), "registry_uri": None})
        setting = Setting(data, shared, self._check(data, factories), budget, self.out)
        report |= {"metric": setting.goal.metric, "mode": setting.goal.mode, "budget": vars(budget)}

        progress.say(
            f"Searching: up to {config.trial_count} trials, {budget.concurrent_trials} at a time"
        )
        trials = tuning.search(setting, factories, self.scratch, progress)
        try:
            with progress.timed("train the winner"):
                winner = judging.choose_winner(trials, self.scratch)
        finally:
            report["trials"] = _leaderboard(trials)
        self._judge(winner, registry)

    def _check(self, data: Any, factories: dict[str, Any]) -> Goal:
        config = self.config
        wanted = [*filter(None, [config.metric]), *(gate.metric for gate in config.gates)]
        task, known = objective_type(data.kind)(data, wanted), list[str]()
        for family, domains in config.space.items():
            point = next(random_points({family: domains}, 0))
            recipe = Recipe(factories[family], point.params(config.space))
            recipe.check(family, data)
            known = list(type(task)(recipe.view_of(data), wanted).metrics)
            needs = {
                "loss": task.needs_own_loss,
                "score_all": "mrr" in wanted and data.kind == "relations",
            }
            for method in (
                m for m, needed in needs.items() if needed and not hasattr(recipe.factory, m)
            ):
                raise ConfigError(
                    f"model_search_space.{family}: this sweep needs a `{method}` method. Add it."
                )
            if (unknown := [m for m in wanted if m not in known]) and not hasattr(
                recipe.factory, "metrics"
            ):
                raise ConfigError(
                    f"{family} has no metric {unknown[0]!r}; {suggest(unknown[0], known)}"
                )
            sizes = domains.get(BATCH_SIZE, Choice((config.global_batch_size,)))
            for size in getattr(sizes, "values", (None,)) if recipe.is_torch else ():
                if not isinstance(size, int) or size % config.num_workers:
                    raise ConfigError(
                        f"global_batch_size={size} does not split over num_workers="
                        f"{config.num_workers}; list multiples of that."
                    )
        metric = config.metric or known[0]
        if metric not in known and not config.mode:
            raise ConfigError(f"{metric!r} is a metric of your own. Set `mode` to min or max.")
        return Goal(metric, config.mode or ("min" if metric in LOWER_IS_BETTER else "max"))

    def _judge(self, winner: Trial, registry: Registry) -> None:
        config, report, setting = self.config, self.report, winner.setting
        epoch = winner.read().best(setting.goal)
        assert epoch is not None
        best = {"trial": winner.id, "family": winner.family, "epoch": epoch["epoch"]}
        report["best"] = best = best | {"model_class": name_of(winner.recipe.factory)}
        best["params"] = plain(dict(winner.recipe.params))
        with self.progress.timed("evaluate"):
            files = judging.bundle(winner, best | {"config": self._public_config(setting)})
            splits = ["train", *["val"] * (not config.cv_folds), "test"]
            found = judging.score(setting, saved.SavedModel(files), splits, self.scratch)
        report["metrics"] = metrics = {"train": {}, "val": epoch["val"]} | found
        report["gates"] = [judging.check_gate(gate, metrics) for gate in config.gates]
        facts = json.loads(files[saved.FACTS]) | {"metrics": metrics}
        files[saved.FACTS] = json.dumps(facts, indent=1).encode()
        decision: dict[str, Any]
        with self.progress.timed("promote"):
            report["version"] = version = registry.register(config.name, files, report)
            if missed := [
                judging.describe_gate(gate) for gate in report["gates"] if not gate["passed"]
            ]:
                decision = {"promoted": False, "reason": f"it missed a gate: {'; '.join(missed)}"}
            else:
                decision = judging.contest(
                    setting, registry, version, metrics["test"], self.scratch
                )
        report["promoted"] = decision.pop("promoted")
        if changed := decision.pop("split_changed", None):
            report["warnings"].append(
                f"`{changed[0]}` has changed, so version {decision['holder']} may have trained on "
                "some of today's test split"
            )
        report["decision"] = decision | {"alias": config.target_env}
        if missed and config.fail_on_quality_gates:
            raise RunError(
                f"Version {version} of {config.name} is not promoted, as {decision['reason']}."
            )

    def _public_config(self, setting: Setting) -> Any:
        options = self.config.model_dump(exclude={"data", "model_search_space", "notify"})
        space = {
            name: {"model_class": name_of(family.model_class)}
            | {"search_grid": {key: vars(domain) for key, domain in family.search_grid.items()}}
            for name, family in self.config.model_search_space.items()
        }
        return redact(
            plain(options | {"model_search_space": space, "data": setting.data.manifest["config"]})
        )

    def end(self, error: str | None) -> dict[str, Any]:
        report, name = self.report, self.config.name
        report |= {"status": "failed", "error": error} if error else {"status": "done"}
        report["seconds"] = self.progress.seconds | {
            "total": round(time.monotonic() - self.started, 3)
        }
        summary = _summarise(report)
        title = f"Sweep {name} {'failed' if error else 'finished'}"
        body = "\n".join([*summary, *filter(None, [error])])
        report["notices"] = self.notifier.send(title, body, failed=bool(error))
        report["warnings"] += [
            f"the notice to {n['to']} failed" for n in report["notices"] if not n["sent"]
        ]
        report = redact(plain(report), self.notifier.urls)
        lines = [*summary, *(f"warning: {warning}" for warning in report["warnings"])]
        if self.claimed:
            with contextlib.suppress(*[StorageError] * bool(error)):
                write_json(storage.join(self.out, REPORT), report)
                pages.publish(self.out, report, None)
                lines.append(f"Report: {redact(storage.join(self.out, pages.PAGE))}")
        if lines:
            self.progress.say(
                "\n  ".join([f"{title} after {report['seconds']['total']:.0f} s", *lines])
            )
        return dict(report)


def _leaderboard(trials: list[Trial]) -> list[dict[str, Any]]:
    rows = []
    for trial in trials:
        record, goal = trial.read(), trial.setting.goal
        best = record.best(goal)
        row = {"id": trial.id, "family": trial.family, "params": dict(trial.recipe.params)}
        row |= {"score": best and best["val"][goal.metric], **vars(record)}  # type: ignore[dict-item]
        rows.append((-goal.merit(best["val"]) if best else float("inf"), plain(row)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _summarise(report: dict[str, Any]) -> list[str]:
    if "decision" not in report:
        return []
    best, metric, decision = report["best"], report["metric"], report["decision"]
    values = ((split, own.get(metric)) for split, own in report["metrics"].items())
    verb = "promoted to" if report["promoted"] else "not promoted to"
    return [
        f"Best: {best['family']} {json.dumps(best['params'])}",
        f"{metric}: "
        + ", ".join(f"{s} {'NaN' if v is None else format(v, '.4f')}" for s, v in values),
        f"Version {report['version']} is {verb} {report['name']}@{decision['alias']}: "
        f"{decision['reason']}",
    ]
