"""Results from made-up numbers, so that their tests need no model."""

import pytest
import torch

import interp_icl as icl


class Made:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def noise(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def hits(self, *shape):
        return (self.noise(*shape) > 0).float()

    def fields(self, values, *, metric="logprob", queries=None, asked="these", digest="those", **settings):
        count = values.shape[-1]
        described = {"n": count, "digest": digest} | ({"asked": asked} if asked else {})
        usual = {"metric": metric, "lower_is_better": metric == "kl", "is_rate": metric == "accuracy"}
        usual |= {"smallest_effect": None, "model": {"name": "m"}, "prompts": described}
        queries = torch.arange(count) if queries is None else queries
        return {"values": values, "queries": queries, "settings": usual | settings}

    def scores(self, values, *, tasks=None, task_names=None, **about):
        return icl.Scores(**self.fields(values, **about), tasks=tasks, task_names=task_names)

    def sweep(self, keys, values=None, **about):
        values = self.noise(len(keys), 20) if values is None else values
        return icl.Sweep(**self.fields(values, **about), baseline=values[0] * 0, variants=list(keys))

    def heads(self, values, **about):
        fields = self.fields(values, method="zero", positions="all", **about)
        return icl.HeadEffects(**fields, baseline=values[0, 0] * 0)

    def grid(self, values, columns, **fields):
        return icl.Grid(
            **self.fields(values),
            measures=["change in logprob"],
            rows=[str(layer) for layer in range(values.shape[1])],
            columns=columns,
            names=["layer", "head"],
            heading="A grid",
            explanation="Made up.",
            **fields,
        )


@pytest.fixture
def made():
    return Made()
