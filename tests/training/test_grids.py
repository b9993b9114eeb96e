"""Grids of runs, against single runs and SciPy."""

import json

import pytest
import tiny
import torch
from scipy import stats

import interp_icl as icl

CONFIG = icl.TrainConfig.preset(
    "markov", steps=3, shots=4, batch_size=4, log_checkpoints=0, model={"width": 8}
)


def test_a_grid_is_its_single_runs(tmp_path):
    def measure(model):
        return icl.evaluate(model, icl.training_task(model).prompts(model, 8))

    settings = {"Flat/wide": {"model.layers": 1, "model": {"mlp": 3}}, "flat wide": {}}
    grid = icl.train_grid(CONFIG, settings, out=tmp_path / "grid", measure=measure, workers=2)
    alone = icl.train(CONFIG.changed(model={"layers": 1, "mlp": 3}, seed=2), tmp_path / "alone")
    assert icl.Run(grid.runs("Flat/wide")[1]).config == alone.config
    assert {path.parent for name in settings for path in grid.runs(name)} == {tmp_path / "grid"}
    tiny.close(grid.curves[0, :, 1], alone.curve().error, 1e-5)
    assert float(grid.values[1, 0, 1]) == pytest.approx(measure(icl.load_model(alone)).mean, abs=1e-5)
    expected = stats.ttest_rel(grid.value("flat wide"), grid.value("Flat/wide")).confidence_interval()
    assert grid.difference("flat wide", "Flat/wide")[1:] == pytest.approx(tuple(expected))
    assert grid.to_frame().loc[1, ["difference_low", "difference_high"]].tolist() == pytest.approx(expected)

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("grid/*/model.safetensors")}
    more = icl.train_grid(CONFIG, settings, out=tmp_path / "grid", seeds=4, workers=1)
    assert torch.equal(more.values[0, :, :3], grid.values[0]) and len(written) == 6
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    with pytest.raises(ValueError, match="steps was 3"):
        icl.train_grid(CONFIG.changed(steps=4), settings, out=tmp_path / "grid", workers=1)


def test_a_run_that_diverges_stops_no_other(tmp_path):
    config = CONFIG.changed(optimizer={"name": "sgd", "clip": 0, "warmup": 0})
    grid = icl.train_grid(config, {"optimizer.lr": [0.1, 1e30]}, out=tmp_path, seeds=[5], workers=1)
    assert grid.values[0, :, 0].isnan().tolist() == [False, True] and grid.plot().axes
    assert "diverged" in repr(grid) and "'optimizer.lr=1e+30' with seed 5" in repr(grid)


def test_the_command(command):
    line = (
        "grid --preset markov --steps 1 --vary shots=3 --vary model.rotary=true,false --seeds 2 --workers 1"
    )
    for _ in range(2):
        code, printed, _ = command(f"{line} --out grid --json")
        assert code == 0 and len(json.loads(printed)["results"]["grid"]["table"]) == 2
    grid = icl.load_result("grid")
    assert [icl.Run(grid.runs(name)[0]).config.model.rotary for name in grid.names] == [True, False]
    for options, message in [
        ("--vary model.layer=1,2", "Did you mean 'layers'"),
        ("--vary shots", "Cannot read"),
    ]:
        code, _, error = command(f"grid --preset markov {options} --out other")
        assert code == 1 and message in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"steps": 3}}, "named changes"),
        ({"settings": {"seed": [1, 2]}}, "seeds="),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"settings": {"steps": range(1, 10**4)}}, "limit"),
        ({"settings": {"model.layers": [1, 0]}}, "layers cannot be 0"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        icl.train_grid(CONFIG, out=tmp_path / "grid", **options)
    assert not (tmp_path / "grid").exists()
