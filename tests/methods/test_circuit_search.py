"""The search for a circuit, the comparison of circuits, and heads' estimates by steps."""

import json
from functools import cache
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods.test_edges import case, plain, plain_values, regression, same, some_edges
from tiny import close

import interp_icl as icl
from interp_icl.engine.edges import search
from interp_icl.engine.edges.jobs import EdgeEngine
from interp_icl.engine.edges.running import Run
from interp_icl.engine.jobs import journal
from interp_icl.methods.circuits.edges import paired
from interp_icl.results.graph import Graph

QUICK = {"iterations": 12}


@cache
def found(by_role=False):
    model = tiny.model("llama")
    prompts = tiny.prompts(model, n=16)
    reference = prompts.aligned_random_labels(0)
    return model, prompts, reference, icl.find_circuit(model, prompts, size=25, by_role=by_role, **QUICK)


def test_the_circuit_of_gradient_descent_is_recovered():
    """Each step reads the residuals through its values, and writes to the prediction."""
    model = icl.descent_model(3, 3, 0.4)
    writers = ["input", "a0.h0", "a1.h0", "a2.h0"]
    known = {f"{writer}->a{step}.h0<v>" for step in range(3) for writer in writers[: step + 1]}
    known |= {f"{writer}->logits" for writer in writers[1:]}
    circuit = icl.find_circuit(model, regression(model, n=32, shots=8), size=len(known), iterations=30)
    assert set(circuit.edges) == known
    assert circuit.curve().query("ranking == 'search' and size == 9")["kl"].item() < 1e-20


def test_the_circuit_of_preprocessing_is_recovered():
    """The first layer reads labels through its keys, and the later ones compare what it wrote."""
    model = icl.preprocessing_model(3, 2, 0.2)
    known = {f"input->a0.h{head}<k>" for head in range(3)}
    known |= {f"a0.h{head}->a{layer}.h0<{part}>" for head in range(3) for layer in (1, 2) for part in "qk"}
    known |= {"input->a1.h0<v>", "input->a2.h0<v>", "a1.h0->a2.h0<v>", "a1.h0->logits", "a2.h0->logits"}
    circuit = icl.find_circuit(model, regression(model, n=32, shots=8), size=len(known), iterations=30)
    assert set(circuit.edges) == known


@pytest.mark.parametrize("by_role", [False, True])
def test_every_reported_value_is_the_oracles_on_held_out_prompts(by_role):
    model, prompts, reference, circuit = found(by_role)
    held_out = model, prompts[circuit.held_out], reference[circuit.held_out]
    everything = plain(model).names
    for size in (10, 25):
        place = circuit.sizes.tolist().index(size)
        close(circuit.kl[0, place], plain_values(*held_out, circuit.top(size), "kl"))
        close(circuit.scores[0, place], plain_values(*held_out, circuit.top(size), "logprob"))
    close(circuit.empty_kl, plain_values(*held_out, [], "kl"))
    close(circuit.intact, plain_values(*held_out, everything, "logprob"))
    if by_role:
        everything = [f"{edge}@{role}" for edge in everything for role in circuit.roles]
    close(circuit.removed_kl[0], plain_values(*held_out, set(everything) - set(circuit.edges), "kl"))
    whole = plain_values(*held_out, circuit.edges, "logprob")
    cut = [plain_values(*held_out, set(circuit.edges) - {edge}, "logprob") for edge in circuit.edges]
    same(circuit.effects, torch.stack(cut) - whole)


def test_the_control_is_eap_ig_on_the_searched_prompts():
    model, prompts, reference, circuit = found()
    searched = [index for index in range(len(prompts)) if index not in circuit.held_out]
    best = icl.score_edges(model, prompts[searched], reference=reference[searched]).top(25)
    expected = plain_values(model, prompts[circuit.held_out], reference[circuit.held_out], best, "kl")
    close(circuit.kl[1, circuit.sizes.tolist().index(25)], expected)


def test_held_out_prompts_do_not_change_the_ranking(llama):
    tokens = torch.randint(3, 600, (12, 8), generator=torch.Generator().manual_seed(0))
    targets = [torch.arange(8) == 7] * len(tokens)
    prompts = icl.token_prompts(llama, tokens, targets)
    corrupted = tokens - (torch.arange(8) == 2).long()

    def circuit():
        reference = icl.token_prompts(llama, corrupted, targets)
        return icl.find_circuit(llama, prompts, reference=reference, size=5, **QUICK)

    first = circuit()
    corrupted[first.held_out, 2] -= 1
    second = circuit()
    assert torch.equal(first.ranking, second.ranking) and not torch.equal(first.kl, second.kl)


def test_the_default_size_removes_nine_tenths_and_the_search_beats_its_start():
    model, _, _ = case("softmax")
    prompts = regression(model, n=256)
    circuit = icl.find_circuit(model, prompts)
    curve = circuit.curve().pivot(index="size", columns="ranking", values="kl_removed")
    assert circuit.size < len(circuit.graph) and curve["search"][circuit.size] > 0.8
    assert curve["search"][curve.index <= 0.6 * circuit.size].max() < 0.9
    assert curve["search"].mean() > curve["EAP-IG"].mean() > curve["random edges"].mean()
    assert circuit.settings["searched_on"] == 128 and len(circuit.held_out) == 64


def test_a_reference_that_changes_nothing_has_no_circuit(llama):
    prompts = tiny.prompts(llama, n=8)
    circuit = icl.find_circuit(llama, prompts, reference=prompts, **QUICK)
    assert circuit.edges == [] and "No circuit" in repr(circuit) and "No circuit" in circuit._repr_html_()


def test_coin_flips_get_no_faithfulness(llama):
    words = [word for word, _ in icl.TextTask.builtin("antonym").pairs]
    flips = torch.randint(2, (len(words),), generator=torch.Generator().manual_seed(0)).tolist()
    task = icl.TextTask([(word, ("yes", "no")[flip]) for word, flip in zip(words, flips, strict=True)])
    circuit = icl.find_circuit(llama, task.prompts(llama, n=32, shots=3), size=20, exact=0, **QUICK)
    assert circuit.curve()["faithfulness"].isna().all() and "nothing shows" in repr(circuit)


@pytest.mark.parametrize("name", ["gpt2", "neox", "qwen3", "linear"])
@torch.no_grad()
def test_gradients_of_a_circuit_equal_finite_differences(name):
    model, prompts, reference = case(name)
    pairs = paired(prompts, reference, None, 0)
    runner = EdgeEngine(model, pairs)
    generator = torch.Generator().manual_seed(0)
    weights, direction = torch.rand(2, len(pairs.roles), len(runner.graph), generator=generator)
    with runner.ready():
        batch = search.PairBatch(runner.network, pairs, torch.arange(len(pairs)))
        run = Run(batch, runner.circuit(weights), differentiable=True)
        with torch.enable_grad():
            loss = run.final.sin().sum()
        slope = (run.edge_gradients(loss) * direction).sum()
        up, down = (Run(batch, runner.circuit(weights + step * direction)).final for step in (1e-3, -1e-3))
    assert float(slope) == pytest.approx(float((up.sin() - down.sin()).sum()) / 2e-3, rel=0.02)


@given(seed=st.integers(0, 1000))
def test_the_best_edge_of_a_ranking_lies_on_the_widest_path(seed):
    graph = Graph((2, 2))
    weights = torch.randn(1, len(graph), generator=torch.Generator().manual_seed(seed))
    ranking = search.connected_ranking(graph, weights)
    assert sorted(ranking.tolist()) == list(range(len(graph)))

    def first_joined(order):
        for size in range(1, len(order) + 1):
            reached = {"input"}
            for edge in graph.names(order[:size].sort().values):
                writer, reader = edge.partition("<")[0].split("->")
                reached |= {reader} if writer in reached else set()
            if "logits" in reached:
                break
        return set(order[:size].tolist())

    assert first_joined(ranking) <= first_joined(weights[0].argsort(descending=True))


def test_a_stopped_search_goes_on_to_the_same_circuit(tmp_path, monkeypatch):
    model, prompts, _, expected = found()
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(journal, "_SLOWDOWN", 1e9)
    gradients = Run.edge_gradients
    with mock.patch.object(Run, "edge_gradients", autospec=True, side_effect=gradients) as counted:

        def stopping(*arguments):
            if counted.call_count == 8:
                raise KeyboardInterrupt
            return gradients(*arguments)

        counted.side_effect = stopping
        with pytest.raises(KeyboardInterrupt), icl.resumable(tmp_path):
            icl.find_circuit(model, prompts, size=25, **QUICK)
        with icl.resumable(tmp_path):
            resumed = icl.find_circuit(model, prompts, size=25, **QUICK)
    assert counted.call_count == QUICK["iterations"] + 1
    assert torch.equal(resumed.ranking, expected.ranking) and not tmp_path.exists()


def test_a_small_budget_changes_nothing():
    model, prompts, _, expected = found()
    circuit = icl.find_circuit(model, prompts, size=25, memory_gb=1e-4, exact=0, **QUICK)
    assert set(circuit.edges) == set(expected.edges)


def test_heads_are_described_by_their_patterns_and_direct_effects():
    model, prompts, reference, circuit = found()
    index = int(circuit.held_out[0])
    last = int(prompts.last[index])
    final = tiny.cached(model, prompts, index, "blocks.2.hook_out")[last]
    assert any(circuit.promoted)
    for (layer, head), promoted, pattern in zip(
        circuit.shown_heads, circuit.promoted, circuit.patterns, strict=True
    ):
        close(pattern, tiny.cached(model, prompts, index, f"blocks.{layer}.attn.hook_pattern")[head])
        intact, other = (
            tiny.cached(model, side, index, f"blocks.{layer}.attn.hook_z") for side in (prompts, reference)
        )
        change = (intact - other)[last, head] @ model.blocks[layer].attn.W_O[head]
        with_head, without = model.unembed(model.ln_final(torch.stack([final, final - change])[None]))[0]
        best = (with_head - without).topk(len(promoted)).indices
        assert promoted == [model.tokenizer.decode([token]) for token in best.tolist()]


def test_circuits_are_compared_on_prompts_that_no_search_saw():
    model, prompts, reference, circuit = found()
    other = [*circuit.edges[:7], *(set(some_edges(model, 0.1)) - set(circuit.edges))]
    compared = icl.compare_circuits(model, prompts, {"found": circuit, "other": other})
    held_out = model, prompts[circuit.held_out], reference[circuit.held_out]
    close(
        compared.kl[:2],
        torch.stack([plain_values(*held_out, edges, "kl") for edges in (circuit.edges, other)]),
    )
    assert compared.sizes == [25, len(other), 25, len(other)]
    assert compared.shared()["shared"].item() == 7 and "share 7 edges" in repr(compared)
    fresh = tiny.prompts(model, n=9, seed=3)
    assert icl.compare_circuits(model, fresh, {"found": circuit}).kl.shape == (2, 9)


def test_a_circuit_goes_through_mib_json(tmp_path):
    *_, circuit = found()
    circuit.to_mib(tmp_path / "circuit.json")
    assert icl.read_mib(tmp_path / "circuit.json").edges == circuit.edges


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "softmax"])
def test_a_heads_estimate_by_steps_is_the_sum_of_its_edges(name):
    model, prompts, reference = case(name)
    heads = icl.estimate_heads(model, prompts, reference=reference, method="resample", steps=3, check=0)
    scores = icl.score_edges(model, prompts, reference=reference, steps=3)
    by_writer = torch.zeros(len(scores.graph.writers)).index_add(0, scores.graph.ends[:, 1], scores.mean)
    same(heads.values.mean(-1).flatten(), by_writer[[".h" in node for node in scores.graph.writers]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 10**6}, "size"),
        ({"size": 0}, "size"),
        ({"iterations": -1}, "iterations"),
        ({"metric": "accuracy"}, "no useful gradient"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        icl.find_circuit(llama, tiny.prompts(llama), **options)


def test_too_few_queries_and_free_text_without_a_reference_are_refused(llama):
    with pytest.raises(ValueError, match="at least 3"):
        icl.find_circuit(llama, tiny.prompts(llama, n=2))
    with pytest.raises(ValueError, match="reference="):
        icl.find_circuit(llama, tiny.contrast(llama)[0])


def test_the_command_leads_with_the_circuit_or_says_why_not(command, model_folder):
    line = f"circuits --model {model_folder} --task antonym --n 4 --shots 2 --top 1"
    code, printed, error = command(f"{line} --size 12 --by-role --json --out o")
    assert code == 0, error
    assert next(iter(json.loads(printed)["results"])) == "edges"
    assert len(icl.load_result("o/edges").edges) == 12 and isinstance(icl.load_result("o"), icl.Circuit)
    code, printed, error = command(f"{line} --metric accuracy --json")
    assert code == 0 and "no circuit of edges" in error and "edges" not in json.loads(printed)["results"]
    assert command(f"{line} --metric accuracy --size 5")[0] == 1
