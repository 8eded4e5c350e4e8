"""Whole models that an earlier release pickled. pickles/save.py says how they were made."""

import io
import lzma
from pathlib import Path

import pytest
import torch

pytest.importorskip("timm")


def saved_cases():
    for path in sorted(Path(__file__).with_name("pickles").glob("*.pt.xz")):
        for name, case in torch.load(io.BytesIO(lzma.decompress(path.read_bytes()))).items():
            yield pytest.param(case, id=f"{path.name.removesuffix('.pt.xz')} {name}")


@pytest.mark.parametrize("case", list(saved_cases()))
@torch.no_grad()
def test_loads_and_gives_the_same_results(case):
    model = torch.load(io.BytesIO(case["model"].numpy().tobytes()), weights_only=False)
    outputs = [model.train(training)(*case["inputs"]) for training in (True, False)]
    torch.testing.assert_close(outputs, case["outputs"], rtol=0, atol=1e-10)
