"""Zhang et al.: averaging where one example does not settle it, the posterior's decay, and the constant."""

import numpy as np
import torch
from protocol import Study, change, show

import interp_icl as icl
from interp_icl.learners.bayes import average

TWINS = icl.TrainConfig.preset(
    "concepts", steps=1000, task={"pool": 8, "label_pairs": 4, "mirrored": True}, model={"classes": 8}
)


def measure(model):
    """KL from exact averaging, of the model and of following the likeliest concept alone."""
    task = icl.training_task(model)
    prompts = task.prompts(model, study.prompts(1024), 20, seed=100)
    distances = icl.bayes_kl(model, prompts)
    of_concepts = task.probabilities(prompts.xs)
    exact = average(of_concepts, prompts.ys)
    likeliest = of_concepts.take_along_dim(exact.posterior.argmax(2)[..., None, None], 2)[:, :, 0]
    alone = (exact.predictive.xlogy(exact.predictive) - exact.predictive.xlogy(likeliest)).sum(2)
    early = slice(1, 6)  # with no example, one concept rules out the other topics' labels
    found = {name: distances[name][early] for name in distances.lines}
    accuracies = icl.wrong_labels(model, prompts, [0, 0.5, 1]).values[0]
    found |= dict(zip(["none flipped", "half flipped", "all flipped"], accuracies, strict=True))
    return found | {"the likeliest concept": alone[:, early]}


def decay(count):
    """The exact log-odds of a concept's twin fall by the KL between them with each example."""
    examples = TWINS.task.sample(count, 21)
    posterior = average(TWINS.task.probabilities(examples.xs), examples.ys).posterior
    true = examples.parameters["task"]
    log_odds = (posterior[range(count), :, true ^ 1] / posterior[range(count), :, true]).log()
    slopes = torch.from_numpy(np.polyfit(np.arange(21), log_odds.T.numpy(), 1)[0])
    noise = TWINS.task.noise
    divergence = (1 - 2 * noise) * np.log((1 - noise) / noise)
    low, high = icl.interval(slopes)
    print(
        f"Log-odds for each example: {slopes.mean():.3f} [{low:.3f}, {high:.3f}]; the KL is {divergence:.3f}"
    )


if __name__ == "__main__":
    study = Study("zhang")
    grid = study.grid(TWINS, None, measure)
    show(grid)
    change(grid, "model", "the likeliest concept")
    decay(study.prompts(1024))
    for dim in (2, 3):
        for beta in (1, dim**-0.5):
            found = icl.kernel_ridge_attention(dim, keys="gaussian", beta=beta, lengths=[study.prompts(1500)])
            print(
                f"Gaussian keys, d = {dim}, beta = {beta:.2f}:",
                found.to_frame().round(2).to_numpy()[:, :5].tolist(),
            )
