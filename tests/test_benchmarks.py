"""The benchmark suite covers every public analysis and command, and its jobs still run."""

from pathlib import Path

import pytest

import interp_icl as icl
from interp_icl.cli.app import app

NO_ANALYSES = {"training_task", "without_heads", "check_model"}


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import jobs

    monkeypatch.setattr(
        jobs.plain, "once", lambda key, job: jobs.plain.TIMED.get(key) or timed(jobs, key, job)
    )
    monkeypatch.setattr(jobs, "step_seconds", lambda *_: 1.0)
    return jobs


def timed(jobs, key, job):
    return jobs.plain.TIMED.setdefault(key, jobs.plain.seconds(job))


def test_every_analysis_and_command_has_a_job(jobs):
    public = {name: getattr(icl, name) for name in icl.__all__}
    analyses = {name for name, thing in public.items() if getattr(thing, "is_analysis", False)}
    assert analyses - NO_ANALYSES <= {name for job in jobs.JOBS for name in (job.function, job.note)}
    commands = {own.name or own.callback.__name__ for own in app.registered_commands}
    assert commands - {"check"} == {job.command.split()[0] for job in jobs.JOBS if job.command}


def test_jobs_and_baselines_run(jobs, model_folder, tmp_path):
    shape = {"width": 8, "layers": 2, "heads": 2}
    sources = {"language": str(model_folder)}
    for name in jobs.CONFIGS:
        sources[name] = str(icl.train(jobs.config(name).changed(model=shape, shots=4), tmp_path / name).path)
    models = {name: icl.load_model(source) for name, source in sources.items()}
    for job in jobs.JOBS:
        case = jobs.Case(sources[job.model], models[job.model], min(job.sizes[0][0], 32), 4)
        if job.command is None and job.function != "pretraining_error":
            job.prepared(case)()
        assert job.baseline is None or job.baseline(case) > 0
