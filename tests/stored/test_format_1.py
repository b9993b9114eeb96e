"""Files that a release wrote. Every later release must open them, so never write them again."""

import shutil
from pathlib import Path

from tiny import close

import interp_icl as icl

FOLDER = Path(__file__).parent / "format-1"


def test_the_run_gives_its_stored_results():
    model = icl.load_model(FOLDER / "run")
    prompts = icl.Run(FOLDER / "run").config.task.prompts(model, 16, 3)
    heads, probes, vector = (icl.load_result(FOLDER / name) for name in ("heads", "probes", "vector"))
    close(icl.ablate_heads(model, prompts, method="zero").values, heads.values)
    close(icl.apply_probes(probes, model, prompts).errors[0], probes.errors[0], 1e-3)
    with vector.apply(model, prompts):
        assert (icl.evaluate(model, prompts).values != heads.baseline).any()
    assert all(repr(result) and result.plot() for result in (heads, probes, vector))


def test_the_run_can_be_continued(tmp_path):
    run = icl.Run(shutil.copytree(FOLDER / "run", tmp_path / "old"))
    assert (
        icl.train(run.config.changed(steps=3), tmp_path / "new", start_from=run).log()["step"].iloc[-1] == 3
    )
