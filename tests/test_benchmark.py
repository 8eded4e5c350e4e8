"""`python -m bnext` and benchmarks/. No test here depends on how fast anything is."""

import json
import os
import platform
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from backends import ROOT
from harness import onednn, report
from harness.memory import peak_bytes
from harness.peers import Compiled
from layers import MODES

from bnext import __main__ as self_test
from bnext import _native
from bnext.benchmark.check import WrongResult, check
from bnext.benchmark.environment import ALLOCATOR_VARIABLES
from bnext.benchmark.workload import Inputs, Workload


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
    monkeypatch.setattr(self_test, "VISITS", 1)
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


@pytest.fixture
def run_compile(monkeypatch):
    """Tracing alone, since generating code would take minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def run(options):
        arguments = f"compile.py --shape 4x8x5x5 --seconds 0 {options}"
        monkeypatch.setattr(sys, "argv", arguments.split())
        runpy.run_path(str(ROOT / "benchmarks" / "compile.py"), run_name="__main__")

    return run


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.0002), ("bfloat16", 1.05)])
@pytest.mark.parametrize("name", ["weight", "running_var"])
def test_the_compile_benchmark_sees_a_small_error(run_compile, monkeypatch, dtype, factor, name):
    run_compile(f"--fusion block --dtype {dtype}")

    def load_wrongly(block, state):
        usual(block, state | {f"bn.{name}": state[f"bn.{name}"] * factor})

    usual = torch.nn.Module.load_state_dict
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", load_wrongly)
    with pytest.raises(SystemExit, match="off by"):
        run_compile(f"--fusion block --dtype {dtype}")


COUNT_FAULTS = """
import resource, sys
from harness.memory import use_allocator
for mode in "default", "keep":
    assert use_allocator(mode) == {"allocator": mode}
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_an_allocator_that_keeps_its_pages_takes_no_faults():
    variables = {k: v for k, v in os.environ.items() if not k.startswith(ALLOCATOR_VARIABLES)}
    output = subprocess.check_output(
        [sys.executable, "-c", COUNT_FAULTS], cwd=ROOT / "benchmarks", env=variables
    )
    default, keep = map(int, output.split())
    assert keep < 32 <= default  # even huge pages take 64


@pytest.mark.skipif("ONEDNN_LIBRARY" not in os.environ, reason="ONEDNN_LIBRARY is not set")
def test_onednn_is_checked_and_timed_where_it_applies(run_layers, monkeypatch, tmp_path):
    options = "--device cpu --shape 4x19x5x3 8x3 --peers onednn --seconds 0".split()  # noqa: SIM905
    run_layers(*options, "--json", tmp_path / "run.jsonl")
    header, *rows = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert header["environment"]["oneDNN"] == onednn.version()
    assert ["onednn" in row["wall"] for row in rows] == [True, True, False] * 6

    monkeypatch.setattr(onednn, "FUSE_RELU", 0)
    with pytest.raises(WrongResult, match="onednn is off by"):
        run_layers(*options)


def test_onednn_refuses_quickly(run_layers, monkeypatch, tmp_path):
    options = ["--device", "cpu", "--peers", "onednn"]
    with pytest.raises(SystemExit, match="no case suits"):
        run_layers(*options, "--mode", "eval")
    monkeypatch.setenv("ONEDNN_LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.setattr(onednn, "library", onednn.library.__wrapped__)
    with pytest.raises(SystemExit, match="Set ONEDNN_LIBRARY"):
        run_layers(*options)
