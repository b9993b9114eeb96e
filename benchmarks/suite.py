"""Every public analysis, through the API and the command line, on an input and on one ten times as large.

python benchmarks/suite.py [--model NAME] [--only WORD ...] [--small]

Each measurement is one call, in a new process. With nnsight installed, it is a second baseline for the
head sweep.
"""

import argparse
import csv
import gc
import importlib.util
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import plain
import torch
from jobs import CONFIGS, JOBS, PAIRS, TEMPLATE, Case, Job, config
from measuring import flop_rates, gauged, machine, seconds

import interp_icl as icl
from interp_icl.models.memory import release_memory

THREADS = torch.get_num_threads()
# Runs a command as it is, and notes the time and memory of the function that it calls.
COMMAND = """
import json, sys
import interp_icl as icl
from interp_icl.cli.app import main

def timed(*args, **options):
    from measuring import gauged
    delattr(icl, name)
    function, found = getattr(icl, name), []
    open(notes, "w").write(json.dumps(gauged(lambda: found.append(function(*args, **options)))))
    return found[0]

name, notes, *arguments = sys.argv[1:]
setattr(icl, name, timed)
main(arguments)
"""
START = """
import sys, transformer_lens
for name in sys.argv[1:]:
    transformer_lens.TransformerBridge.boot_transformers(name)
"""
COLUMNS = "Job", "Input", "API seconds", "Ratio", "Of FLOP limit", "Command seconds", "Ratio", "Peak GB"


def forked(work: Callable[[], Any]) -> Any:
    """Run in a copy of this process, so that no job inherits another's caches or freed memory."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        torch.set_num_threads(THREADS)
        sender.send((work(), plain.TIMED))

    gc.freeze()  # or the child's collector would copy every page that holds an object
    release_memory()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    found, timed = receiver.recv()
    process.join()
    plain.TIMED.update(timed)
    return found


def python(*arguments: Any) -> float:
    """The seconds that a new interpreter takes."""
    command, here = [sys.executable, "-c", *map(str, arguments)], Path(__file__).parent

    def run() -> None:
        done = subprocess.run(command, cwd=here, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)

    return seconds(run)


def through_api(job: Job, case: Case) -> tuple[float, float, float]:
    sum(weight.sum() for weight in case.model.parameters())  # mapped weights count once they are read
    icl.evaluate(case.model, Case(case.source, case.model, 1, 2).prompts)  # the baselines are warm too
    return gauged(job.prepared(case))


def through_command(job: Job, case: Case, folder: Path) -> tuple[float, ...]:
    """What ``gauged`` gives for the function, and the whole command's seconds."""
    line = str(job.command).format(n=case.n, shots=case.shots, config=folder / "linear.toml").split()
    if line[0] not in ("train", "grid", "demo"):
        line += ["--model", case.source, "--n", str(case.n)]
    if job.model == "language" and line[0] != "regret":
        line += ["--task", str(folder / "pairs.csv"), "--template", TEMPLATE, "--shots", str(case.shots)]
    whole = python(COMMAND, job.function, folder / "notes", *line, "--out", tempfile.mkdtemp(dir=folder))
    return *json.loads((folder / "notes").read_text()), whole


def measure(job: Job, case: Case, folder: Path, rate: float) -> list[str]:
    """The cells of a row, after its first."""
    if job.command:
        took, peak, flops, whole = through_command(job, case, folder)
    else:
        (took, peak, flops), whole = forked(lambda: through_api(job, case)), None
    baseline = forked(lambda: job.baseline and job.baseline(case))
    cells = [job.unit.format(n=case.n, shots=case.shots), f"{took:.3g}", ratio(baseline, took)]
    cells.append(f"{flops / rate / took:.0%}" * bool(flops))
    if whole is None:
        return [*cells, "", "", f"{peak:.2f}"]
    name = [case.source] if job.model == "language" else []
    start = plain.once(("start", *name), lambda: python(START, *name))
    return [*cells, f"{whole:.3g}", ratio(baseline and baseline + start, whole), f"{peak:.2f}"]


def ratio(baseline: float | None, took: float) -> str:
    return "" if baseline is None else f"{baseline / took:.{int(baseline < 10 * took)}f}x"


def inputs(folder: Path, name: str) -> dict[str, str]:
    """Write the pair file and the small models' runs. Returns each model's source."""
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("input", "output"), *PAIRS])
    tables = [
        f"[{key}]\n" + "".join(f"{k} = {v!r}\n" for k, v in own.items())
        for key, own in CONFIGS["linear"].items()
    ]
    (folder / "linear.toml").write_text("shots = 50\n" + "".join(tables))
    runs = {kind: str(icl.train(config(kind), folder / kind, progress=False).path) for kind in CONFIGS}
    return runs | {"language": name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-410m")
    parser.add_argument("--only", nargs="+", default=[""], help="jobs whose name or model has one of these")
    parser.add_argument("--small", action="store_true", help="only the smaller input")
    args = parser.parse_args()
    threads = machine()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    usual, rate = forked(flop_rates)
    print(f"{threads}; {usual / 1e9:.0f} GFLOP/s by default, {rate / 1e9:.0f} at best; {args.model}")
    print("Baselines are timed on a sample of the heads, prompts or steps, and multiplied out.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in icl.__all__:
        getattr(icl, name)
    jobs = list(JOBS)
    if importlib.util.find_spec("nnsight"):
        sweep = next(job for job in JOBS if job.function == "ablate_heads")
        second = Job(
            sweep.function,
            sweep.sizes,
            lambda c: (1 + c.heads) * plain.nnsight_head(c.model, c.prompts),
            sweep.call,
            note="last, against nnsight",
        )
        jobs.insert(jobs.index(sweep) + 1, second)
    with tempfile.TemporaryDirectory() as scratch:
        sources = inputs(Path(scratch), args.model)
        models = {kind: icl.load_model(source) for kind, source in sources.items()}
        for job in jobs:
            command = f", `{job.command.split()[0]}`" if job.command else ""
            label = f"`{job.function}`{f' ({job.note})' * bool(job.note)}{command}"
            if any(word in f"{label} {job.model}" for word in args.only):
                cases = [Case(sources[job.model], models[job.model], *size) for size in job.sizes]
                found = [measure(job, case, Path(scratch), rate) for case in cases[: 2 - args.small]]
                cells = [", ".join(filter(None, column)) for column in zip(*found, strict=True)]
                print(
                    f"| {' | '.join([label + ', small model' * (job.model != 'language'), *cells])} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
