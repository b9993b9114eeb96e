"""A save replaces an earlier result or report, and nothing else; and no failure leaves a mixture."""

import errno
import json
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import SafetensorError

import interp_icl as icl
from interp_icl.results import folders, storage


def scores(value):
    settings = {"metric": f"is {value}", "model": {"name": "m"}, "prompts": {"n": 3}}
    return icl.Scores(values=torch.full((3,), float(value)), settings=settings)


def report(value, *names):
    return icl.Report("t", {name: scores(value) for name in names}, names[0])


def content(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(icl.Report, "to_html", lambda self: self[self.main].settings["metric"])


@pytest.mark.parametrize("name", ["a.csv", "report.html", "parts.json", "result.json", "b/result.json", "b"])
def test_a_file_that_no_report_lists_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        report(1, "a", "b").save(tmp_path, overwrite=True)
    assert content(tmp_path) == {name: b"mine"}


def test_a_result_saved_inside_a_report_is_not_one_of_its_parts(tmp_path):
    report(1, "a", "b").save(tmp_path)
    scores(2).save(tmp_path / "c")
    with pytest.raises(FileExistsError, match=r"c/result\.json"):
        report(3, "a", "c").save(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="a part of the report"):
        scores(4).save(tmp_path / "b", overwrite=True)
    scores(5).save(tmp_path, overwrite=True)
    assert sorted(content(tmp_path)) == ["c/result.json", "c/result.safetensors", *folders.RESULT_FILES]
    assert not (tmp_path / "b").exists() and icl.load_result(tmp_path).mean == 5


def test_a_listing_cannot_claim_files_outside_its_folder(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    report(1, "a").save(tmp_path / "out")
    (tmp_path / "out/link").symlink_to(tmp_path)
    listed = json.loads((tmp_path / "out/parts.json").read_text())
    listed["files"] += ["../mine.txt", str(tmp_path / "mine.txt"), "link/mine.txt"]
    (tmp_path / "out/parts.json").write_text(json.dumps(listed))
    report(2, "a").save(tmp_path / "out", overwrite=True)
    assert (tmp_path / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["../../x", "/x", "..", "", "a\\b", "A", "a.csv", "report.html", 3])
def test_a_part_needs_a_file_name_of_its_own(tmp_path, name):
    with pytest.raises(ValueError, match="The part"):
        report(1, "a", name).save(tmp_path / "in/side/out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("earlier", ["report", "result", "format 1", "nothing"])
@pytest.mark.parametrize("new", [report(2, "a", "c"), scores(2)], ids=["report", "result"])
def test_a_kill_at_any_step_leaves_whole_results_and_no_stale_table(tmp_path, monkeypatch, earlier, new):
    for fatal in count():
        folder, steps = tmp_path / str(fatal), count()
        if earlier == "format 1":
            shutil.copytree(Path(__file__).parents[1] / "stored/format-1/report", folder)
        elif earlier != "nothing":
            (report(1, "a", "b") if earlier == "report" else scores(1)).save(folder)

        def dying(step, steps=steps, fatal=fatal):
            def run(*args, **kwargs):
                if next(steps) >= fatal:
                    raise KeyboardInterrupt
                return step(*args, **kwargs)

            return run

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, dying(getattr(Path, name)))
            try:
                new.save(folder, overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        if earlier != "nothing":
            found = icl.load_result(folder)
            assert (found.settings["metric"] == "is 2") == (found.mean == 2)
            for table in folder.glob("[as]*.csv"):
                assert table.name == "attribution.csv" or found.settings["metric"] in table.read_text()
        new.save(folder, overwrite=True)
        assert not (folder / "b.csv").exists() and not (folder / "b/result.safetensors").exists()
    assert fatal > 1


@pytest.mark.parametrize("error", [SafetensorError("No space left"), OSError(errno.ENOSPC, "No space left")])
def test_a_full_disk_gets_a_message_and_costs_nothing(tmp_path, monkeypatch, error):
    report(1, "a", "b").save(tmp_path)
    before = content(tmp_path)

    def full(*_, **__):
        raise error

    monkeypatch.setattr(storage, "save_file", full)
    with pytest.raises(OSError, match=r"Cannot write to .* No space left"):
        report(2, "a").save(tmp_path, overwrite=True)
    assert content(tmp_path) == before


def test_home_folders_and_numpy_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    replace(scores(1), settings=scores(1).settings | {"seed": np.int64(3)}).save("~/o")
    assert icl.load_result("~/o").settings["seed"] == 3 and (tmp_path / "o").is_dir()


def test_json_keeps_every_digit():
    tiny = replace(scores(1), values=torch.tensor([2e-11], dtype=torch.float64))
    text = json.dumps(icl.Report("t", {"a": tiny}, "a").to_dict(), allow_nan=False)
    assert json.loads(text)["results"]["a"]["table"] == [
        {"metric": "is 1", "mean": 2e-11, "low": None, "high": None}
    ]
