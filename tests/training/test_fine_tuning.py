import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file

import interp_icl as icl
from interp_icl.training.fine_tuning import LanguageObjective
from interp_icl.training.objective import RegressionObjective


def config(base, **changes):
    settings = {"base": str(base), "tasks": ["parity", "antonym"], "shots": 2, "steps": 6, "log_every": 3}
    return icl.read_config(settings | {"optimizer": {"lr": 0.003, "warmup": 1}} | changes)


@pytest.mark.parametrize(("lora", "scheme"), [(0, "prefix"), (4, "invicl")])
def test_the_loaded_run_has_the_trained_loss_and_its_scheme(model_folder, tmp_path, lora, scheme):
    own = config(model_folder, lora=lora, scheme=scheme, steps=30, log_every=30)
    state = torch.get_rng_state()
    run = icl.train(own, tmp_path)
    model, errors, losses = icl.load_model(run), run.log()["error"], []
    assert torch.equal(state, torch.get_rng_state()) and errors.iloc[-1] < errors.iloc[0] - 0.2
    for batch in LanguageObjective(own, torch.device("cpu")).validation:
        prompts = icl.text_prompts(model, batch.origin.items)
        found = icl.evaluate(model, prompts)
        losses.append(-found.values / prompts.scored.sum(1))
    assert float(torch.cat(losses).mean()) == pytest.approx(errors.iloc[-1], abs=1e-3)
    assert found.settings["prompts"]["scheme"] == scheme and len(icl.generate(model, prompts, 2)) == 8
    assert found.settings["model"]["training"]["tasks"] == ["parity", "antonym"]


@pytest.mark.parametrize("lora", [0, 2])
def test_resuming_is_exact(model_folder, tmp_path, monkeypatch, lora):
    own, batch = config(model_folder, lora=lora, checkpoint_every=3), LanguageObjective.batch
    whole = load_file(icl.train(own, tmp_path / "whole").path / "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LanguageObjective, "batch", lambda self, step: batch(self, step) if step < 4 else 1 / 0)
        icl.train(own, tmp_path / "cut")
    run = icl.train(icl.Run(tmp_path / "cut").config, tmp_path / "cut", resume=True)
    resumed = load_file(run.path / "model.safetensors")
    assert all(torch.equal(resumed[name], whole[name]) for name in whole if name != "trainer/seconds")


def test_adapters_refuse_a_changed_base(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    run = icl.train(config(base, lora=2, steps=1), tmp_path / "run")
    tiny.hf_model("llama", initializer_range=0.1).save_pretrained(base)
    with pytest.raises(ValueError, match="base model has changed"):
        icl.load_model(run)


def test_from_the_shell(command, model_folder, tmp_path):
    text = f'base = "{model_folder}"\ntasks = ["parity"]\nscheme = "invicl"\nlora = 2\nshots = 2\n'
    (tmp_path / "c.toml").write_text(text)
    assert command("train c.toml --steps 2 --out run")[0] == 0
    code, printed, _ = command("invariance --model run --task antonym --n 3 --shots 3 --orders 2")
    assert code == 0 and "invicl is invariant" in printed
    assert "--task is needed" in command("eval --model run")[2]


@pytest.mark.parametrize("scheme", ["prefix", "bag", "invicl", "invicl/sequential", "causal/symmetric"])
def test_a_small_model_trains_on_what_the_engine_measures(tmp_path, scheme):
    model = {"scheme": scheme, "layout": "separate", "positions": 32, "layers": 2, "width": 16}
    own = icl.read_config({"model": model, "shots": 4, "queries": 2, "steps": 3})
    run = icl.train(own, tmp_path)
    batches = RegressionObjective(own, torch.device("cpu")).validation
    found = torch.cat([icl.evaluate(icl.load_model(run), batch).values for batch in batches]).mean() / 5
    assert float(found) == pytest.approx(run.log()["error"].iloc[-1], rel=1e-4)
