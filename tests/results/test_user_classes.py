"""A user's own subclass of ``Result``."""

import json
import sys
from dataclasses import dataclass, make_dataclass

import numpy as np
import pandas as pd
import pytest
import torch

import interp_icl as icl
from interp_icl.results import storage


@dataclass(frozen=True)
class Norms(icl.Result):
    norms: torch.Tensor
    extra: object = None

    def to_frame(self):
        low, high = icl.interval(self.norms)
        return pd.DataFrame({"layer": range(len(low)), "norm": self.norms.mean(1), "low": low, "high": high})


def test_fields_and_a_table_are_enough(made, tmp_path):
    extra = {(0, 1): made.noise(2), "array": np.arange(3), "$tuple": [(1, "a")], 7: {"deep": None}}
    result = Norms(made.noise(3, 8), extra, settings={"model": "just a name"})
    icl.Report("Mine", {"norms": result}, "norms").save(tmp_path)
    loaded = icl.load_result(tmp_path)
    assert type(loaded) is Norms and torch.equal(loaded.norms, result.norms)
    assert torch.equal(loaded.extra.pop((0, 1)), extra[0, 1])
    assert np.array_equal(array := loaded.extra.pop("array"), [0, 1, 2]) and isinstance(array, np.ndarray)
    assert loaded.extra == {"$tuple": [(1, "a")], 7: {"deep": None}}
    assert repr(loaded).split()[:5] == ["Norms", "layer", "norm", "low", "high"]
    [axes] = loaded.plot().axes
    bars = np.array(axes.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(bars, result.to_frame()[["low", "high"]])


def test_a_user_s_class_does_not_take_over_a_built_in_name(made, tmp_path):
    table = {"to_frame": lambda self: pd.DataFrame()}
    mine = make_dataclass("Scores", [("values", object)], bases=(icl.Result,), namespace=table, frozen=True)
    mine(made.noise(4)).save(tmp_path / "mine")
    made.scores(made.noise(4)).save(tmp_path / "built-in")
    assert type(icl.load_result(tmp_path / "mine")) is mine
    assert type(icl.load_result(tmp_path / "built-in")) is icl.Scores


def test_a_class_is_found_after_a_move_but_never_imported(tmp_path, monkeypatch):
    (tmp_path / "their_module.py").write_text("class Theirs: pass")
    monkeypatch.syspath_prepend(tmp_path)
    for folder, kind in {"moved": "__main__:Norms", "unknown": "their_module:Theirs"}.items():
        storage.write_result(tmp_path / folder, {"norms": torch.ones(1, 2)}, {"kind": kind, "fields": {}})
    assert type(icl.load_result(tmp_path / "moved")) is Norms
    with pytest.raises(ValueError, match=r"Theirs, a user's own class.*Define or import"):
        icl.load_result(tmp_path / "unknown")
    assert "their_module" not in sys.modules


def test_what_could_not_be_loaded_again_is_not_saved(tmp_path):
    class Undecorated(Norms):
        more: int = 1

    with pytest.raises(ValueError, match="needs @dataclass"):
        Undecorated(torch.ones(1, 2)).save(tmp_path)
    with pytest.raises(ValueError, match="'extra' holds a DataFrame"):
        Norms(torch.ones(1, 2), [pd.DataFrame()]).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_values_need_no_settings(made, tmp_path):
    values = icl.Values(made.noise(2, 2, 6), {"pair": [(0, "a"), (1, "b")], "rate": [0.1, 1e-3]}, name="gain")
    values.save(tmp_path)
    loaded = icl.load_result(tmp_path)
    assert loaded.to_xarray().identical(values.to_xarray()) and repr(loaded) == repr(values)
    assert json.loads((tmp_path / "result.json").read_text())["axes"]["values"] == ["pair", "rate", "prompt"]
