import pytest
import tiny
import torch

import interp_icl as icl


def miss(outputs, targets):
    """It uses the raw outputs, so that a softmax taken too early would show."""
    return -outputs.gather(1, targets[:, None]).sum()


@torch.no_grad()
def scored_outputs(model, prompts):
    """For each prompt, its outputs at the scored positions and their targets."""
    outputs = model(prompts.inputs)
    return [(outputs[i][scored], prompts.targets[i][scored]) for i, scored in enumerate(prompts.scored)]


def test_order_sensitivity_takes_a_metric(llama):
    prompts = tiny.prompts(llama, shots=3)
    versions = [prompts, *map(prompts.reordered, prompts.other_orders(2))]
    runs = [scored_outputs(llama, version) for version in versions]
    scores = torch.tensor([[miss(*prompt) for prompt in run] for run in runs])
    averaged = []
    for orders in zip(*runs, strict=True):
        mean = torch.stack([outputs.softmax(1) for outputs, _ in orders]).mean(0)
        averaged.append(miss(mean.log(), orders[0][1]))
    result = icl.order_sensitivity(llama, prompts, "causal", orders=3, metric=miss)
    assert result.measures[2:] == ["miss()", "spread of miss()", "miss(), averaged over orders"]
    assert result.rates == ["flip rate"] and result.settings["lower_is_better"]
    tiny.close(result.values[2:, 0], torch.stack([scores.mean(0), scores.std(0), torch.stack(averaged)]))


def test_a_choice_among_labels_is_scored_in_any_size_of_chunk(llama):
    task = icl.TextTask([(f"w{i}", ["yes", "no"][i % 2]) for i in range(30)])
    prompts = task.prompts(llama, n=8, shots=2)
    margins = [
        icl.evaluate(llama, p, metric="logit_diff").values for p in (prompts, prompts.reordered([1, 0]))
    ]
    result = icl.order_sensitivity(llama, prompts, "causal", metric="logit_diff", memory_gb=1e-4)
    tiny.close(result.values[2, 0], torch.stack(margins).mean(0))
    assert "label_accuracy" in icl.order_sensitivity(llama, prompts, "causal", metric="label_accuracy").rates


def test_metrics_that_one_set_of_outputs_cannot_give_are_refused(llama):
    with pytest.raises(ValueError, match="kl compares an edited run"):
        icl.order_sensitivity(llama, tiny.prompts(llama), metric="kl")
    cities = icl.TextTask([(f"w{i}", ["New York", "New Delhi"][i % 2]) for i in range(30)])
    prompts = cities.prompts(llama, n=4, shots=2)
    with pytest.raises(ValueError, match="a pass for each possible answer"):
        icl.order_sensitivity(llama, prompts, "causal", metric="logit_diff")
    assert "accuracy" in icl.order_sensitivity(llama, prompts, "causal").measures


def test_position_effects_take_a_metric(llama):
    prompts = tiny.prompts(llama, shots=2)

    def blanking(place):
        def hooks(index):
            def blank(state, hook):
                is_label = prompts.select("labels")[index] & (prompts.demos[index] == place)
                state[0, is_label[: state.shape[1]]] = 0

            return [("blocks.0.hook_in", blank)]

        return tiny.plain_logprob(llama, prompts, hooks).exp()

    expected = torch.stack([blanking(0), blanking(1)]) - tiny.plain_logprob(llama, prompts).exp()
    result = icl.position_effects(llama, prompts, "causal", metric="prob")
    torch.testing.assert_close(result["causal"].float(), expected, rtol=1e-2, atol=1e-9)
    assert result.labels[1] == "change in prob" and not result.summary.is_rate


def test_the_study_passes_its_metric_on(llama):
    report = icl.study_invariance(llama, tiny.prompts(llama), "causal", metric="accuracy")
    assert report["orders"].settings["metric"] == report["places"].settings["metric"] == "accuracy"
    assert report["places"].summary.is_rate
