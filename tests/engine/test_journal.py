"""A stopped sweep goes on, and never with another job's values."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import interp_icl as icl
from interp_icl.engine.jobs import journal
from interp_icl.engine.placement import Editor


@pytest.fixture(autouse=True)
def saving_at_once(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)


@contextmanager
def counting(stop_at=None):
    """Lists each batch that ran under variants, and interrupts the one numbered ``stop_at``."""
    ran, finish = [], Editor.finish

    def counted(editor):
        if editor.variants:
            if len(ran) == stop_at:
                raise KeyboardInterrupt
            ran.append(editor.batch.ids.tolist())
        return finish(editor)

    with mock.patch.object(Editor, "finish", counted):
        yield ran


def interrupt(job, folder, after):
    with pytest.raises(KeyboardInterrupt), icl.resumable(folder), counting(after):
        job()


@pytest.mark.parametrize("options", [{}, {"method": "mean"}, {"method": "resample"}, {"fast": False}])
def test_only_the_rest_is_run(llama, tmp_path, options):
    def job():
        return icl.ablate_heads(llama, tiny.prompts(llama, n=5), batch_size=1, **options).values

    interrupt(job, tmp_path / "progress", 3)
    with icl.resumable(tmp_path / "progress"), counting() as ran:
        resumed = job()
    assert len(ran) == 2 and torch.equal(resumed, job())
    assert not (tmp_path / "progress").exists()


def test_path_patching_goes_on_too(llama, tmp_path):
    def job():
        return icl.patch_paths(llama, tiny.prompts(llama), [(0, 1), (2, 2)], batch_size=1).values

    interrupt(job, tmp_path, 7)
    with icl.resumable(tmp_path), counting() as ran:
        resumed = job()
    assert len(ran) == 2 and torch.equal(resumed, job())


def test_other_batches_use_what_was_done(llama, tmp_path):
    prompts = tiny.prompts(llama, n=6)
    interrupt(lambda: icl.ablate_heads(llama, prompts, batch_size=1), tmp_path, 3)
    with icl.resumable(tmp_path), counting() as ran:
        resumed = icl.ablate_heads(llama, prompts, batch_size=2)
    assert len(ran) == 2
    tiny.close(resumed.values, icl.ablate_heads(llama, prompts).values)


@pytest.mark.parametrize(
    "change", ["weight", "prompts", "metric", "positions", "reference", "edit", "hook", "scheme"]
)
def test_any_change_starts_afresh(tmp_path, change):
    model = icl.load_model(tiny.hf_model("llama"), tokenizer=tiny.tokenizer())
    options, prompts, context = {"method": "mean", "batch_size": 1}, tiny.prompts(model), nullcontext()
    interrupt(lambda: icl.ablate_heads(model, prompts, **options), tmp_path, 3)
    if change == "weight":
        model.blocks[1].attn.o.original_component.weight.data[3, 4:6] *= -1
    elif change == "prompts":
        prompts = prompts.shuffled()
    elif change == "edit":
        context = icl.editing(model, icl.Edit("mlp_out", 0))
    elif change == "hook":
        context = model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)])
    else:
        others = {"metric": "prob", "positions": "last", "reference": prompts, "scheme": "bag"}
        options[change] = others[change]
    with icl.resumable(tmp_path), context, counting() as ran:
        icl.ablate_heads(model, prompts, **options)
    assert len(ran) == 4 and len(list(tmp_path.iterdir())) == 1


def test_a_function_as_metric_is_never_kept(llama, tmp_path):
    def job():
        icl.ablate_heads(llama, tiny.prompts(llama), metric=lambda outputs, _: outputs.sum(), batch_size=1)

    interrupt(job, tmp_path, 3)
    assert not list(tmp_path.iterdir())


def test_a_command_resumes_from_its_out_folder(command, model_folder, tmp_path):
    line = f"ablate --model {model_folder} --task antonym --n 4 --shots 2 --top 0 --memory-gb 0.0005 --out "
    with counting() as whole:
        assert command(line + "whole")[0] == 0
    with counting(2):
        assert command(line + "out")[0] != 0
    with counting() as rest:
        code, _, messages = command(line + "out")
    assert code == 0 and rest == whole[2:] and "Resuming" in messages
    assert torch.equal(icl.load_result("out").values, icl.load_result("whole").values)
    assert not (tmp_path / "out" / ".progress").exists()


def test_arrays_that_differ_only_in_the_middle_are_other_edits(llama, tmp_path):
    first, second = np.zeros((2, 4, 12))
    second[2, 6] = 5

    def sweep(value):
        with icl.editing(llama, icl.Edit("z", 0, operation="add", value=value)):
            return icl.ablate_heads(llama, tiny.prompts(llama), method="zero").values

    with np.printoptions(threshold=4, edgeitems=1), icl.resumable(tmp_path):
        assert repr(first) == repr(second)
        found = [sweep(first), sweep(second)]
    tiny.close(found[1], sweep(torch.from_numpy(second)))
    assert (found[0] - found[1]).abs().max() > 1e-2
