import dataclasses
import pickle
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import interp_icl as icl
from interp_icl.learners.catalog import LEARNERS, LearnerName
from interp_icl.models.small_config import ModelConfig
from interp_icl.tasks.builtin import BUILTIN_TASKS, BuiltinName
from interp_icl.tasks.functions import FAMILIES, FunctionName
from interp_icl.training.config import OptimizerConfig, PresetName


@pytest.mark.parametrize("build", [icl.read_config, lambda data: icl.TrainConfig(**data)])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"stpes": 5}, r"Unknown key 'stpes' in (the config|TrainConfig)\. Did you mean 'steps'\?"),
        ({"model": {"widht": 8}}, r"Unknown key 'widht' in \[model\]\. Did you mean 'width'\?"),
        (
            {"curriculum": {"zzz": 8}},
            r"Unknown key 'zzz' in \[curriculum\]\. The keys are: steps, dim, shots\.",
        ),
        ({"model": 3}, r"\[model\] must be a table of settings, not 3\."),
        ({"steps": 0, "shots": 1.5}, r"steps cannot be 0: input should be greater than 0\."),
        ({"steps": np.True_}, r"steps cannot be True: it is a number, not a switch\."),
        ({"pruned": [[0, True]]}, r"pruned cannot be True: it is a number, not a switch\."),
        ({"model": {"heads": [True] * 3}}, r"heads cannot be True: it is a number, not a switch\."),
        ({"model": {"heads": 0}}, r"heads cannot be 0: input should be greater than 0; or .* tuple\."),
        ({"task": {"mean": float("inf")}}, r"mean cannot be inf: input should be a finite number\."),
        ({"optimizer": {"lr": float("nan")}}, r"lr cannot be nan: input should be a finite number\."),
        ({"model": {"classes": 1}}, r"classes must be 0, for a numeric output, or at least 2\."),
        ({"min_shots": 11}, r"min_shots must be between 0 and 10, not 11\."),
    ],
)
def test_a_mistake_gets_one_plain_sentence(build, data, message):
    with pytest.raises(ValueError, match=f"^{message}$") as raised:
        build(data)
    assert raised.type is ValueError


def test_settings_are_ordinary_frozen_dataclasses():
    config = icl.TrainConfig(steps=np.int64(5), model={"heads": [1, 2, 4]}, optimizer={"lr": np.float32(0.5)})
    assert type(config.steps) is int and type(config.optimizer.lr) is float
    assert config.model == ModelConfig(heads=(1, 2, 4)) and config.optimizer == OptimizerConfig("muon", 0.5)
    assert {config, pickle.loads(pickle.dumps(config)), icl.TrainConfig(**dataclasses.asdict(config))} == {
        config
    }
    assert dataclasses.replace(config, steps=7).steps == 7
    with pytest.raises(ValueError, match=r"^steps cannot be 0"):
        dataclasses.replace(config, steps=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = 1


def test_every_number_refuses_true():
    for cls in (icl.TrainConfig, icl.FineTuneConfig, icl.RegressionTask, ModelConfig, OptimizerConfig):
        for setting in dataclasses.fields(cls):
            if type(setting.default) in (int, float):
                with pytest.raises(ValueError, match=f"^{setting.name} cannot be True"):
                    cls(**{setting.name: True})


def test_the_choices_in_signatures_are_those_that_exist():
    presets = Path(icl.__file__).parent.glob("training/presets/*.toml")
    assert set(get_args(PresetName)) == {path.stem for path in presets}
    assert get_args(LearnerName) == tuple(LEARNERS)
    assert get_args(FunctionName) == tuple(FAMILIES)
    assert get_args(BuiltinName) == BUILTIN_TASKS
