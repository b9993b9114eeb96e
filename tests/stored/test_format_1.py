"""Files that a release wrote. Every later release must open them, so never write them again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from tiny import close

import interp_icl as icl

FOLDER = Path(__file__).parent / "format-1"


def test_the_run_gives_its_stored_results():
    model = icl.load_model(FOLDER / "run")
    prompts = icl.Run(FOLDER / "run").config.task.prompts(model, 16, 3)
    heads, probes, vector = (icl.load_result(FOLDER / name) for name in ("heads", "probes", "vector"))
    close(icl.ablate_heads(model, prompts, method="zero").values, heads.values)
    close(icl.apply_probes(probes, model, prompts).errors[0], probes.errors[0], 1e-3)
    assert torch.equal(icl.apply_probes(probes, model, prompts).groups < 0, probes.groups < 0)
    with vector.apply(model, prompts):
        assert (icl.evaluate(model, prompts).values != heads.baseline).any()
    assert all(repr(result) and result.plot() for result in (heads, probes, vector))


def test_the_run_can_be_continued(tmp_path):
    run = icl.Run(shutil.copytree(FOLDER / "run", tmp_path / "old"))
    assert (
        icl.train(run.config.changed(steps=3), tmp_path / "new", start_from=run).log()["step"].iloc[-1] == 3
    )


@pytest.mark.parametrize("file", sorted(FOLDER.rglob("result.json")), ids=lambda file: file.parent.name)
def test_every_result_opens_whole(file, tmp_path):
    result, stored = icl.load_result(file.parent), json.loads(file.read_text())["fields"]
    for name, tensor in load_file(file.with_suffix(".safetensors")).items():
        close(getattr(result, name), tensor, 0)
    assert stored.pop("settings").items() <= result.settings.items()
    assert all(getattr(result, name) == value for name, value in stored.items())
    result.save(tmp_path)
    assert repr(icl.load_result(tmp_path)) == repr(result) and result.plot()


def test_stored_accuracies_are_still_rates():
    for name, part in (("scores", ""), ("controls", "controls")):
        stored = pd.read_csv(FOLDER / f"report/{name}.csv").iloc[-1]
        found = icl.load_result(FOLDER / "report" / part).to_frame().iloc[-1]
        assert stored["high"] > 0.5 and found["high"] == pytest.approx(stored["high"])
