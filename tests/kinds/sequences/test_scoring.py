"""Every held-out event is scored once, from the history before it."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch
from recommender_cases import DIGITS, TEST_START, VAL_START, Untrained, log_store, ratings
from scipy import stats

import raydata
from raydata.kinds.sequences.batches import SequentialModelInputData, SequentialModuleLabelData
from raydata.models import SASRec, SemanticSASRec

WINDOW = 4
PERIODS = {"val": (VAL_START, TEST_START), "test": (TEST_START, math.inf)}


def histories_before(log, stop):
    """Those that the ingest keeps."""
    earlier = log[log.time < stop].sort_values("time")
    return [events for _, events in earlier.groupby("user") if len(events) >= 2]


def tokens_of(data):
    if data.item_width > 1:
        return {film: [digit + 2 for digit in digits] for film, digits in DIGITS.items()}
    return {int(film): [token] for token, film in enumerate(data.id_map()) if film}


@torch.no_grad()
def log_probabilities(model, tokens, history, films):
    """Each film is the label of a copy of the history, in a batch that is made here."""
    shown = torch.tensor([token for seen in history for token in tokens[seen]]).repeat(
        len(films), 1
    )
    answers = torch.tensor([tokens[film] for film in films])
    columns = torch.arange(shown.shape[1])[-answers.shape[1] :]
    places = torch.cartesian_prod(torch.arange(len(films)), columns)
    inputs = SequentialModelInputData(None, {"film": shown}, torch.ones_like(shown))
    targets = SequentialModuleLabelData({"film": answers.flatten()}, {"film": places})
    by_token = model((inputs, targets)).log_softmax(1).gather(1, answers.view(-1, 1))
    return dict(zip(films, by_token.double().view(len(films), -1).sum(1).tolist(), strict=True))


def ranks_by_brute_force(trained, training_log, log, split):
    training = [events.film.tolist() for events in histories_before(training_log, VAL_START)]
    popularity = pd.Series([film for films in training for film in films]).value_counts()
    known = {film for films in training for film in films[-WINDOW - 1 :]}
    known = set(DIGITS) if trained.data.item_width > 1 else known
    (start, stop) = PERIODS[split]
    tokens = tokens_of(trained.data)
    ranks = []
    for events in histories_before(log, stop):
        for event in events[events.time >= start].itertuples():
            history = [film for film in events.film[events.time < event.time] if film in known]
            scores = popularity.to_dict()
            if history:
                unseen = sorted(known - set(history))
                scores = log_probabilities(trained.model, tokens, history[-WINDOW:], unseen)
            places = dict(zip(scores, stats.rankdata([-s for s in scores.values()]), strict=True))
            ranks.append(places.get(event.film, math.inf))
    return sorted(ranks)


@pytest.mark.parametrize("build", [SASRec, SemanticSASRec])
def test_validation_and_the_final_scores_rank_every_event_as_brute_force_does(build, tmp_path):
    log = ratings(12)
    assert log[log.time >= TEST_START].groupby("user").size().max() > WINDOW + 1
    data = log_store(log, tmp_path / "s", build is SemanticSASRec, beam_width=36)
    trained = Untrained(data, lambda data: build(data, dim=8, layers=1))
    judged = trained.objective().for_evaluation
    by_ranks = [
        batch
        for rank in range(2)
        for batch in epoch(judged, 16, split="val", rank=rank, world_size=2)
        if len(batch[0].mask)
    ]
    in_validation = trained.outcomes(by_ranks)
    assert sorted(in_validation["rank"]) == ranks_by_brute_force(trained, log, log, "val")
    final = trained.outcomes_on(data, "test", tmp_path)
    assert sorted(final["rank"]) == ranks_by_brute_force(trained, log, log, "test")
    assert len(final["loss"]) == len(final["rank"]) > 3 * data.splits["test"]


@pytest.mark.parametrize("semantic", [False, True])
def test_a_rival_with_other_ids_is_scored_on_every_event(semantic, tmp_path):
    log = ratings(12)
    earlier = log[log.film % 5 != 0]
    rival = Untrained(log_store(earlier, tmp_path / "then"), lambda data: SASRec(data, dim=8))
    today = log_store(log, tmp_path / "now", semantic, sequence_length=2)
    ranks = rival.outcomes_on(today, "test", tmp_path)["rank"]
    assert sorted(ranks) == ranks_by_brute_force(rival, earlier, log, "test")


def asked_films(data, split):
    """The first item that each row asks for."""
    films = []
    for _, targets in epoch(data.with_options(for_scoring=True), 9, split=split):
        rows = targets.label_location["film"][:, 0].numpy()
        for first in np.unique(rows, return_index=True)[1]:
            tokens = targets.labels["film"][first : first + data.item_width].numpy()
            films += data.values_of("film", tokens).to_pylist()
    return sorted(films)


def held_out_films(log, split):
    start, stop = PERIODS[split]
    events = pd.concat(histories_before(log, stop))
    return sorted(events.film[events.time >= start])


def last_item(sequence, padding_token, masking_token):
    rows = torch.arange(len(sequence))
    columns = (sequence != padding_token).sum(1) - 1
    hidden = sequence.index_put((rows, columns), torch.tensor(masking_token))
    location = torch.stack([rows, columns], 1)
    return raydata.LabelFunctionOutput(hidden, sequence[rows, columns], location)


@pytest.mark.parametrize("labels", ["random_mask", {"next_k": 2}, last_item], ids=range(3))
def test_any_labels_ask_for_each_held_out_event_and_for_no_other(labels, tmp_path):
    log = ratings().groupby("user").filter(lambda events: (events.time < VAL_START).sum() > 2)
    data = log_store(log, tmp_path / "s", labels=labels)
    wanted = held_out_films(log, "test")
    assert asked_films(data, "test") == wanted
    outcomes = Untrained(data, SASRec).outcomes_on(data, "test", tmp_path)
    assert len(outcomes["rank"]) == len(outcomes["loss"]) == len(wanted)


def test_next_k_scores_no_training_item_under_leave_one_out(tmp_path):
    log = ratings().groupby("user").filter(lambda events: len(events) > 5)
    options = {"split": "leave_one_out", "val_start": None, "test_start": None}
    data = log_store(log, tmp_path / "s", labels={"next_k": 3}, **options)
    last_films = log.sort_values("time").groupby("user").film.last()
    assert asked_films(data, "test") == sorted(last_films)
    assert len(Untrained(data, SASRec).outcomes_on(data, "test", tmp_path)["rank"]) == len(
        last_films
    )


def test_a_label_function_that_asks_for_training_events_is_refused(tmp_path):
    def first_item(sequence, padding_token, masking_token):
        location = torch.stack([torch.arange(len(sequence)), 0 * sequence[:, 0]], 1)
        return raydata.LabelFunctionOutput(sequence, sequence[:, 0], location)

    data = log_store(ratings(), tmp_path / "s", labels=first_item)
    with pytest.raises(raydata.RunError, match="only a row's last item is held out"):
        asked_films(data, "test")


@pytest.mark.parametrize("as_dates", [False, True])
def test_no_training_event_takes_the_place_of_a_held_out_one_that_was_dropped(as_dates, tmp_path):
    log = ratings()
    log.loc[(log.time >= TEST_START) & (log.index % 2 == 0), "film"] = 999
    options = {"unknown_items": "drop"}
    written = log
    if as_dates:
        written = log.assign(time=pd.to_datetime(log.time * 60, unit="s"))
        options |= {"val_start": VAL_START * 60, "test_start": TEST_START * 60}
    data = log_store(written, tmp_path / "s", semantic=True, **options)
    assert asked_films(data, "test") == held_out_films(log[log.film != 999], "test")
