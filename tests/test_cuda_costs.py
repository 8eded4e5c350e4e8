"""benchmarks/fit_cuda_costs.py, on timings made up from known constants."""

import gzip
import json
import random
from itertools import product

import cuda_plans
import fit_cuda_costs
import numpy as np
import pytest
from backends import INSTALLED
from emulator import CARDS

SHAPES = [(64, 256, 3136), (64, 512, 49), (8, 99, 1001), (12544, 1024, 1), (200_704, 64, 1)]
CALLS = ["forward", "add backward", "masked forward"]


@pytest.fixture
def script(monkeypatch, tmp_path):
    """With a copy of the header to write to."""
    (tmp_path / "cost.h").write_text(fit_cuda_costs.HEADER.read_text())
    monkeypatch.setattr(fit_cuda_costs, "HEADER", tmp_path / "cost.h")
    return fit_cuda_costs


def constants(script):
    return np.array(list(script.read_constants(script.HEADER.read_text()).values()))


def write_timings(path, truth):
    """What cuda_plans.py would write on an H100 that obeyed `truth`, with 1% of noise."""
    noise = random.Random(0)
    with gzip.open(path, "wt") as file:
        for shape, (dtype, size), call in product(SHAPES, [("bf16", 2), ("fp32", 4)], CALLS):
            arguments = cuda_plans.plan_arguments(shape, dtype, call) | {"device": "H100"}
            rows, scale = [], noise.uniform(0.5, 2)
            for forced in noise.sample(list(cuda_plans.geometries(shape, size, call, 132)), 60):
                INSTALLED.force_cuda_plan(**forced)
                cost = INSTALLED.cuda_cost_function(**arguments)(truth)
                plan, time = INSTALLED.cuda_plan(**arguments), scale * cost * noise.gauss(1, 0.01)
                rows.append({"forced": forced, "plan": plan, "us": time})
            INSTALLED.force_cuda_plan()
            case = {"shape": shape, "dtype": dtype, "call": call, "rows": rows}
            print(json.dumps(case), file=file)
    return str(path)


@pytest.mark.parametrize("card", CARDS)
def test_the_script_reads_the_constants_that_the_planner_uses(script, card):
    for shape, backward in product(SHAPES, [False, True]):
        cost = INSTALLED.cuda_cost_function(*shape, 2, backward, device=card)
        assert (
            cost(constants(script)) == INSTALLED.cuda_plan(*shape, 2, backward, device=card)["cost"]
        )


def test_the_fit_recovers_the_constants_behind_the_timings(script, tmp_path):
    old = constants(script)
    truth = old * np.exp(np.random.default_rng(0).uniform(-1, 1, len(old)))
    timings = write_timings(tmp_path / "plans.jsonl.gz", truth)
    script.main([timings, "--device", "H100", "--write"])
    new = constants(script)

    calls = script.load(timings, "H100")
    assert script.slowdown(calls, new) < 1.015 < 1.03 < script.slowdown(calls, old)
    assert np.median(abs(np.log(new / truth))) < 0.05 < 0.3 < np.median(abs(np.log(old / truth)))


def test_timings_from_another_card_are_refused(script, tmp_path, capsys):
    timings = write_timings(tmp_path / "plans.jsonl.gz", constants(script))
    with pytest.raises(SystemExit):
        script.main([timings, "--device", "T4"])
    assert "name the timed card" in capsys.readouterr().err
