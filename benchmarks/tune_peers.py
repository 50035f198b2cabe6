"""Other ways to choose a rate. Each returns the rate, and the whole runs that it takes to end with a trained model."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tune_sweep import Sweep, train

OFFSETS = range(-4, 3)  # the doublings of the best rate that a sweep covers


def range_test(sweep: Sweep, seed: int, steps: int = 200) -> tuple[float, float]:
    """A tenth of the rate at which the smoothed loss is lowest, while the rate climbs from 1e-6 to 10 (Smith 2017)."""
    climbing = replace(sweep.task, horizon=steps, schedule=lambda fraction: 1e7**fraction)
    losses = train(climbing, 1e-6, seed, checks=())["loss"]
    smoothed = np.convolve(np.nan_to_num(losses, nan=1e9, posinf=1e9), np.ones(21) / 21, "valid")
    return 1e-7 * 1e7 ** ((10 + int(smoothed.argmin())) / steps), 1 + len(losses) / sweep.task.horizon


def grid(sweep: Sweep, phase: int) -> tuple[float, float]:
    """Five whole runs at rates 4× apart, which hold the best if `phase` is 0. Those outside the sweep lose."""
    powers = [sweep.best_power() + offset for offset in OFFSETS[phase::2]]
    return sweep.rate(min(powers, key=lambda power: sweep.losses(power, 1))), 5


def optuna_trials(sweep: Sweep, seed: int, trials: int = 12) -> Iterator[tuple[float, float]]:
    """After each trial, the best finished one. TPE with successive halving replays the sweep's runs of one seed.

    It is told the sweep's range, and neither its evaluations nor a repeated rate cost anything."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=4), pruner=pruner)
    best, trained = sweep.best_power(), dict.fromkeys(OFFSETS, 0.0)
    for _ in range(trials):
        trial = study.ask()
        run = sweep.run(best + (offset := trial.suggest_int("offset", OFFSETS[0], OFFSETS[-1])), 0)
        for step, loss in zip(run["eval_steps"], run["held_out"], strict=True):
            trained[offset] = max(trained[offset], min(step, len(run["loss"])) / sweep.task.horizon)
            trial.report(loss, round(step / run["eval_steps"][0]))
            if loss == math.inf or (step < sweep.task.horizon and trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)
        if study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            yield sweep.rate(best + study.best_params["offset"]), sum(trained.values())
