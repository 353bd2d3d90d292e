"""One sweep, from the config to the notice."""

import contextlib
import dataclasses
import functools
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from raydata import report as pages
from raydata.core.cluster import nodes, runtime
from raydata.core.config.base import Config, ConfigSource, RawConfig, read_config, saving_frames
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, RaydataError, RunError, StorageError
from raydata.core.findings import Progress
from raydata.core.io import storage
from raydata.core.io.inputs import MARKER
from raydata.core.io.secrets import mask, redact
from raydata.core.store.base import AnyStore, Store
from raydata.core.store.folder import claim, save_frame
from raydata.core.store.publishing import run_ingest
from raydata.core.store.report import REPORT
from raydata.core.store.shards import write_json
from raydata.core.store.versions import Manifest
from raydata.kinds.registry import objective_type
from raydata.sweeps import planning, promotion, refit, reporting
from raydata.sweeps.config import SweepConfig
from raydata.sweeps.loading import LoopLoader
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.registry import packing, saved
from raydata.sweeps.registry.client import STORE, Registry, lasting_registry_uri
from raydata.sweeps.resources import choose_resources
from raydata.sweeps.search import tuning
from raydata.sweeps.search.searcher import SearchState
from raydata.sweeps.train.mailbox import Mailbox
from raydata.sweeps.train.trials import SweepContext, Trial, plain
from raydata.tasks.classification import Decision


def run_sweep(
    source: ConfigSource,
    out: str | None,
    overrides: Sequence[str],
    progress: Progress,
    *,
    prune: bool = False,
    fresh: bool = False,
) -> dict[str, Any]:
    data_has_own_file = isinstance(read_config(source).values.get("data"), str | os.PathLike)
    for_data = [
        override for override in overrides if data_has_own_file and override.startswith("data.")
    ]
    raw = read_config(source, [override for override in overrides if override not in for_data])
    config = raw.build(SweepConfig)
    sweep = _Sweep(config, storage.absolute(out or f"runs/{config.name}"), progress)
    try:
        data_overrides = [override.removeprefix("data.") for override in for_data]
        sweep.run(raw, data_overrides, prune=prune, fresh=fresh)
    except Exception as error:
        sweep.end(mask(str(error) if isinstance(error, RaydataError) else repr(error)))
        raise
    finally:
        if sweep.mailbox is not None:
            sweep.mailbox.close()
        if sweep.claimed:
            with contextlib.suppress(StorageError):
                storage.delete_folder(sweep.scratch)
    return sweep.end(None)


def _as_float(value: float | None) -> float:
    """JSON holds NaN as None."""
    return math.nan if value is None else value


def _decision_facts(decision: Decision, val: dict[str, float]) -> dict[str, Any]:
    """`val` has the winner's metrics, and with them the threshold that a rule gave."""
    if decision.positive is None:
        return {}
    threshold = val["threshold"] if decision.is_rule else decision.threshold
    if decision.is_rule and threshold is None:
        if decision.min_precision is None:
            remedy = "it has no such sample. Hold out more"
        else:
            remedy = f"no threshold reaches a precision of {decision.min_precision:g}. Lower that"
        raise RunError(f"No threshold fits the class {decision.positive!r} on `val`: {remedy}.")
    return {"positive_class": decision.positive, "threshold": threshold}


class _Sweep:
    def __init__(self, config: SweepConfig, out: str, progress: Progress) -> None:
        self.config = config
        self.out = out
        self.progress = progress
        self.notifier = reporting.Notifier(config.notify)
        self.claimed = False
        #: Made before the search if the first trial's workers start early.
        self.mailbox: Mailbox | None = None
        self.started = time.monotonic()
        self.scratch = storage.join(out, "scratch", uuid.uuid4().hex[:8])
        self.store = config.store or storage.join(out, STORE)
        self.report = reporting.empty_report(config.name)

    def run(self, raw: RawConfig, data_overrides: list[str], *, prune: bool, fresh: bool) -> None:
        config = self.config
        report = self.report
        get_data = self._plan_data(raw, data_overrides, prune=prune, fresh=fresh)
        if not config.in_process and runtime.may_begin_without_ray():
            runtime.start_in_background()  # while the models' libraries are imported
        factories = {n: load_function(f.model_class) for n, f in config.model_search_space.items()}
        any_torch = any(Recipe(factory, {}).is_torch for factory in factories.values())
        if config.cv_folds and any_torch:
            raise ConfigError("`cv_folds` is for estimators. With torch models, use `val_size`.")
        if not (config.registry_uri or storage.is_local(self.out)):
            raise ConfigError(f"SQLite cannot live on {self.out}. Set `registry_uri`.")
        folder = getattr(raw.values.get("registry_uri"), "folder", None)
        registry_uri = lasting_registry_uri(config.registry_uri, self.out, folder)
        budget, report["device"] = choose_resources(config, any_torch)
        claim(self.out, "sweep")
        self.claimed = True
        self._require_shared(self.out)
        if any_torch:
            self.mailbox = tuning.start_workers(config, budget)
        registry = Registry(registry_uri, self.out)
        report["registry"] = registry.uri

        registry.pin_earlier(config.name, self.store)
        data = self._adopt(get_data())
        objective = objective_type(data.kind)(data)
        if config.refit:
            refit.require_refit(objective)
        served_positive = registry.positive_class(config.name, config.target_env)
        decision = planning.choose_decision(config, objective, served_positive)
        goal = planning.check_families(config, data, factories)
        report |= {"metric": goal.metric, "mode": goal.mode, "budget": vars(budget)}
        loader = LoopLoader(raw, objective, registry, self.out)
        loaded = loader.load(config, factories)
        self._warn([*loader.warnings, *planning.doubtful_params(config, factories)], at_once=True)
        for_workers = loaded.model_copy(update={"data": None, "notify": (), "registry_uri": None})
        context = SweepContext(data, for_workers, goal, budget, self.out, decision)
        try:
            with reporting.TrialMonitor(self.progress, registry.log) as monitor:
                winner, trials = self._search(context, factories, monitor)
            self._warn(monitor.warnings)
            start = winner.config.warm_start if winner.recipe.is_torch else None
            ancestor = loader.ancestors.get(start)
            with self.progress.timed("evaluate"):
                candidate = self._examine(winner, ancestor)
            files = self._final_model(winner, candidate, ancestor)
            with self.progress.timed("promote"):
                self._promote(winner, candidate, files, trials, registry)
        except BaseException as error:
            registry.abandon(config.name, interrupted=not isinstance(error, Exception))
            raise

    def _warn(self, warnings: Iterable[str], at_once: bool = False) -> None:
        """All are shown at the end. `at_once` is for those that may make the user stop."""
        for warning in warnings:
            if warning not in self.report["warnings"]:
                self.report["warnings"].append(warning)
                if at_once:
                    self.progress.say(f"warning: {warning}")

    def _require_shared(self, folder: str) -> None:
        if not self.config.in_process:
            nodes.require_shared([storage.join(folder, MARKER)])

    def _save_frame(self, frame: Any) -> str:
        claim(self.out, "sweep")
        return save_frame(self.store, frame)

    def _plan_data(
        self, raw: RawConfig, overrides: list[str], *, prune: bool, fresh: bool
    ) -> Callable[[], AnyStore]:
        """It checks the data's config now, and leaves the ingest to the function."""
        if isinstance(self.config.data, Store):
            data = planning.given_store(self.config, self.config.data, prune=prune, fresh=fresh)
            self.store = data.uri
            return lambda: data
        with saving_frames(self._save_frame):
            kind, config = planning.data_config(self.config, raw, overrides)
        return functools.partial(self._ingest, kind, config, prune=prune, fresh=fresh)

    def _ingest(self, kind: type[AnyStore], config: Config, *, prune: bool, fresh: bool) -> Any:
        actors = 0 if self.config.in_process and not self.config.num_actors else None
        with self.progress.timed("ingest"):
            return run_ingest(
                kind,
                config,
                self.store,
                num_actors=actors,
                prune=prune,
                fresh=fresh,
                visible=self.progress.visible,
                publish=pages.publish,
            )

    def _adopt(self, data: AnyStore) -> AnyStore:
        """The store, with the functions and maps of its config loaded."""
        self.report |= {key: data.report[key] for key in ("rows", "rejected", "splits", "warnings")}
        manifest = data.manifest
        if isinstance(self.config.data, Store):  # it may be a view, or have other options
            self.report |= {"rows": sum(data.splits.values()), "splits": data.splits}
            manifest = cast(Manifest, saved.manifest_of(data))
        self.report |= {
            "store": data.uri,
            "store_version": data.version,
            "fingerprint": data.fingerprint,
        }
        planning.require_splits(data, self.config)
        self._require_shared(data.uri)
        bundled = objective_type(data.kind)(data).bundled_config()
        return saved.restore_store(data.uri, manifest, bundled, {})

    def _search(
        self, context: SweepContext, factories: dict[str, Any], monitor: reporting.TrialMonitor
    ) -> tuple[Trial, list[Trial]]:
        """The winner, and all trials."""
        count = self.config.trial_count
        at_once = context.budget.concurrent_trials
        trials_word = "1 trial" if count == 1 else f"up to {count} trials"
        self.progress.say(self.report["device"])
        self.progress.say(f"Searching: {trials_word}, {at_once} at a time")
        state = SearchState(context, factories)
        with self.progress.timed("search"):
            trials = tuning.search(state, self.scratch, monitor, self.mailbox)
        records = [trial.read() for trial in trials]
        self._warn(
            [
                *state.findings.warnings,
                *(warning for record in records for warning in record.warnings),
            ]
        )
        starved = [record for record in records if record.starved]
        if starved:
            self.report["warnings"].append(
                f"the search ended early, with {len(starved)} of its trials waiting: "
                f"{starved[0].error}"
            )
        try:
            with self.progress.timed("train the winner"):
                return promotion.choose_winner(trials, self.scratch, monitor), trials
        finally:
            self.report["trials"] = reporting.leaderboard(trials)

    def _examine(self, winner: Trial, ancestor: saved.SavedModel | None) -> promotion.Candidate:
        config = self.config
        report = self.report
        context = winner.context
        epoch = winner.read().best(context.goal)
        assert epoch is not None
        report["best"] = {
            "trial": winner.id,
            "family": winner.family,
            "epoch": epoch["epoch"],
            "model_class": name_of(winner.recipe.factory),
            "params": plain(dict(winner.recipe.params)),
        }
        decision = _decision_facts(context.decision, epoch["val"])
        report |= decision
        facts = report["best"] | decision | {"config": reporting.public_config(config, context)}
        candidate = promotion.examine(winner, facts, ancestor, self.scratch)
        evaluations = dict(candidate.evaluations)
        if config.cv_folds:  # each row of `train` was in one fold's `val`
            metrics = {name: _as_float(value) for name, value in epoch["val"].items()}
            evaluations["val"] = dataclasses.replace(evaluations["train"], metrics=metrics)
        candidate = dataclasses.replace(candidate, evaluations=evaluations)
        report |= plain(reporting.describe_scores(evaluations))
        if "test" in candidate.unseen:
            report["seen_by_warm_start"] = int((~candidate.unseen["test"]).sum())
        if "val" in candidate.unseen:
            self._warn([reporting.describe_seen_val(winner, candidate.unseen["val"])])
        report["gates"] = [
            plain(promotion.check_gate(gate, candidate, winner.objective, config.min_gate_samples))
            for gate in config.gates
        ]
        return candidate

    def _final_model(
        self, winner: Trial, candidate: promotion.Candidate, ancestor: saved.SavedModel | None
    ) -> saved.Files:
        """The files to register: the candidate's, or those of its refit."""
        report = self.report
        files = packing.with_facts(candidate.files, metrics=report["metrics"])
        if not (self.config.refit and all(gate["passed"] for gate in report["gates"])):
            return files
        self.progress.say("Refitting the winner on all the data")
        with self.progress.timed("refit"):
            files = refit.refit(winner, saved.SavedModel(files), ancestor, self.scratch)
        report["refit"] = saved.SavedModel(files).facts["refit"]
        return files

    def _promote(
        self,
        winner: Trial,
        candidate: promotion.Candidate,
        files: saved.Files,
        trials: list[Trial],
        registry: Registry,
    ) -> None:
        config = self.config
        report = self.report
        model = saved.SavedModel(files)
        report["environment"] = model.environment
        files |= packing.mlflow_files(model, winner.objective, self.scratch)
        report["version"] = version = registry.register(config.name, files, report, trials)
        registry.pin(config.name, version, files, self.store)
        missed = [gate["reason"] for gate in report["gates"] if not gate["passed"]]
        decision: dict[str, Any]
        if missed:
            decision = {"promoted": False, "reason": f"it missed a gate: {'; '.join(missed)}"}
        else:
            decision = plain(
                promotion.contest(winner.context, registry, version, candidate, self.scratch)
            )
        report["promoted"] = decision.pop("promoted")
        report["decision"] = decision | {"alias": config.target_env}
        if "holder_test" in decision:
            registry.note_comparison(config.name, version, reporting.comparison_of(report))
        if missed and config.fail_on_quality_gates:
            raise RunError(
                f"Version {version} of {config.name} is not promoted, as {decision['reason']}."
            )

    def end(self, error: str | None) -> dict[str, Any]:
        report = self.report
        name = self.config.name
        report |= {"status": "failed", "error": error} if error else {"status": "done"}
        seconds = time.monotonic() - self.started
        report["seconds"] = self.progress.seconds | {"total": round(seconds, 3)}
        summary = reporting.summarise(report)
        title = f"Sweep {name} {'failed' if error else 'finished'}"
        body = "\n".join([*summary, error] if error else summary)
        report["notices"] = self.notifier.send(title, body, failed=bool(error))
        for notice in report["notices"]:
            if not notice["sent"]:
                report["warnings"].append(f"the notice to {notice['to']} failed")
        report = redact(plain(report), self.notifier.urls)
        lines = [*summary, *(f"warning: {warning}" for warning in report["warnings"])]
        if self.claimed:
            try:
                write_json(storage.join(self.out, REPORT), report)
                pages.publish(self.out, report, None)
                lines.append(f"Report: {redact(storage.join(self.out, pages.PAGE))}")
            except StorageError:
                if error is None:  # or it would hide the first one
                    raise
        if lines:
            self.progress.say("\n  ".join(redact([f"{title} after {seconds:.0f} s", *lines])))
        return dict(report)
