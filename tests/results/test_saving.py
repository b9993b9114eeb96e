import csv
import json
from dataclasses import fields

import matplotlib
import pytest
import tiny
import torch

import interp_icl as icl


@pytest.fixture(scope="module")
def report():
    model = tiny.model("llama")
    groups = {"=cmd|' /C calc'!A0": [(0, 0)], r"$\nope$ <b>": [(1, 1), (2, 2)]}
    return icl.study_heads(model, tiny.prompts(model, n=6, shared=True), groups=groups, estimate=True, top=3)


def test_every_result_survives_saving_and_shows_itself(report, llama, tmp_path):
    style = matplotlib.rcParams.copy()
    for name, result in (report.results | {"scores": icl.evaluate(llama, tiny.prompts(llama))}).items():
        result.save(tmp_path / name)
        loaded = icl.load_result(tmp_path / name)
        assert type(loaded) is type(result) and loaded.to_frame().equals(result.to_frame())
        for field in fields(result):
            old, new = getattr(result, field.name), getattr(loaded, field.name)
            if isinstance(old, torch.Tensor):
                tiny.close(new, old, 0)
                assert old.ndim == len(result.axes[field.name]) and not old.requires_grad
            else:
                assert old == new
        assert loaded.plot()._repr_png_().startswith(b"\x89PNG") and "<table>" in loaded._repr_html_()
    assert dict.__eq__(style, matplotlib.rcParams)


def test_notes_say_what_the_numbers_are(report):
    text = repr(report["heads"])
    assert (
        "conditional on that one set" in text
        and "Too few prompts" in text
        and "first-order estimates" in text
    )


def test_text_stays_text_in_tables(report, tmp_path):
    report["groups"].to_csv(tmp_path / "t.csv")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (
        rows[0]["group"].startswith("'=")
        and float(rows[0]["effect"]) == report["groups"].to_frame()["effect"][0]
    )
    assert "&lt;b&gt;" in report["groups"]._repr_html_()


def test_nothing_is_overwritten_silently(report, tmp_path, monkeypatch):
    report.save(tmp_path)
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(FileExistsError):
        report["groups"].save(tmp_path)
    smaller = icl.Report("t", {"curve": report["top_heads"]}, "curve")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(icl.Report, "to_html", lambda self: 1 / 0)
        smaller.save(tmp_path, overwrite=True)
    assert isinstance(icl.load_result(tmp_path), icl.HeadEffects)
    smaller.save(tmp_path, overwrite=True)
    assert isinstance(icl.load_result(tmp_path), icl.TopHeadsCurve)
    assert (tmp_path / "mine.txt").exists() and not (tmp_path / "groups.csv").exists()


def test_damaged_and_newer_files(report, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a saved result"):
        icl.load_result(tmp_path)
    report["heads"].save(tmp_path)
    (tmp_path / "result.safetensors").write_bytes((tmp_path / "result.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        icl.load_result(tmp_path)
    (tmp_path / "result.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        icl.load_result(tmp_path)
