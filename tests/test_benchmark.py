"""`python -m bnext` and benchmarks/layers.py. No test here depends on how fast anything is."""

import json
import runpy
import sys
from functools import partial

import pytest
import torch
from backends import ROOT

from bnext import __main__ as self_test
from bnext import _native
from bnext.benchmark import report
from bnext.benchmark.check import WrongResult, check
from bnext.benchmark.peers import Compiled
from bnext.benchmark.timing import peak_bytes
from bnext.benchmark.workload import MODES, Inputs, Workload


@pytest.fixture(autouse=True)
def _restore_cuda_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.fixture
def run_layers(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["layers.py", *map(str, arguments)])
        runpy.run_path(str(ROOT / "benchmarks" / "layers.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def spoil_result(monkeypatch, direction, place):
    """Put the last channel of one of the kernels' results off by 1%."""
    function = getattr(_native.kernels, direction)

    def spoilt(*arguments):
        results = function(*arguments)
        results[place].movedim(min(1, results[place].dim() - 1), 0)[-1] *= 1.01
        return results

    monkeypatch.setattr(_native.kernels, direction, spoilt)


def test_self_test_prints_the_build_the_checks_and_a_table(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bnext"])
    monkeypatch.setattr(self_test, "FUSIONS", ["add+relu"])
    self_test.main()
    output = capsys.readouterr().out
    for text in (_native.kernels.instruction_set(), torch.__version__, "agree", "vs stock"):
        assert text in output


def test_self_test_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bnext"])
    spoil_result(monkeypatch, "forward", 0)
    with pytest.raises(SystemExit, match="off by"):
        self_test.main()


@pytest.mark.parametrize("place", range(4), ids=["x", "weight", "bias", "residual"])
def test_the_check_sees_each_wrong_gradient(monkeypatch, place):
    workload = Workload((4, 40, 9), fusion="add+relu")
    spoil_result(monkeypatch, "backward", place)
    with pytest.raises(WrongResult):
        check(workload, Inputs(workload, "cpu"))


@pytest.mark.parametrize("masked", [[], ["--masked"]], ids=["unmasked", "masked"])
def test_a_saved_run_prints_the_same_tables(run_layers, tmp_path, device, masked):
    saved = tmp_path / "run.jsonl"
    options = "--shape 4x6x5 8x3 --dtype bf16 --fusion add+silu --peers stock floor --seconds 0"
    output = run_layers(
        *options.split(), *masked, "--device", device, "--json", saved, "--mode", *MODES
    )
    header, *rows = map(json.loads, saved.read_text().splitlines())
    assert header["environment"]["torch"] == torch.__version__
    assert len(rows) == 3 * len(MODES)
    peers = {"bnext", "stock", "floor", *(["unmasked"] if masked else [])}
    for clock in ["wall", "device"] if device == "cuda" else ["wall"]:
        assert all(set(row[clock]) == peers for row in rows)
    assert run_layers("--report", saved) == output


def test_summary_has_geometric_means_and_the_worst_case():
    def row(channels, **times):
        return vars(Workload((2, channels))) | {"bytes": 8, "wall": {"bnext": 2, **times}}

    rows = [row(3, stock=16, compiled=4), row(5, stock=1), row(7, stock=4, compiled=16)]
    cells = report.summary(rows, "wall", ["mode"]).splitlines()[-1].split("|")[1:-1]
    assert [cell.strip() for cell in cells] == [
        "3",
        "2.00 (0.50)",
        "4.00 (2.00) of 2",
        "2.00 (2.00) of 2",
        "2x5",
    ]


def test_peak_memory_counts_what_is_held_at_once(device):
    def step():
        first = torch.empty(2**20, dtype=torch.uint8, device=device)
        for _ in range(3):
            first.clone()

    assert peak_bytes(step, device) == 2 * 2**20


def test_the_compiled_peer_stays_compiled_past_the_recompile_limit(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    count = torch._dynamo.config.recompile_limit + 2
    for channels in range(2, 2 + count):
        workload = Workload((4, channels), fusion="relu")
        Compiled(workload, "cpu").step(Inputs(workload, "cpu"))
    assert len(graphs) == count
