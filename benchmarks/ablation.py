"""Head ablation against the best plain TransformerLens loop with our kernels, and against the FLOP limit.

python benchmarks/ablation.py [--model NAME ...] [--shots N] [--times N] [--ragged]
"""

import argparse
from functools import partial
from typing import Any

import torch
from measuring import flop_rates, machine, our_kernels, seconds

import interp_icl as icl

JOBS = {"last": (16, False), "all": (2, False), "query": (16, True)}  # prompts, shared demonstrations
SAMPLED_HEADS = 3
SIZES = 4, 8, 16  # of the baseline's batches; each sampled head tries one


def one_token_task(model: Any) -> icl.TextTask:
    """Every prompt then has one length, so the baseline pays for no padding."""
    pairs = icl.TextTask.builtin("antonym").pairs
    count = lambda word: len(model.tokenizer.encode(f" {word}", add_special_tokens=False))  # noqa: E731
    return icl.TextTask([(x, y) for x, y in pairs if count(x) == count(y) == 1])


@torch.no_grad()
def plain_head(
    model: Any, prompts: icl.Prompts, positions: str, head: tuple[int, int], size: int
) -> torch.Tensor:
    """One ``run_with_hooks`` for each batch, unembedding only the scored positions."""
    values = []
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        where, columns = batch.select(positions), batch.scored.any(0).nonzero()[:, 0]

        def zero(z: torch.Tensor, hook: Any, where: torch.Tensor = where) -> None:
            z[:, :, head[1]][where] = 0

        hooks = [(f"blocks.{head[0]}.attn.hook_z", zero)]
        logits = model.run_with_hooks(batch.inputs, fwd_hooks=hooks, logits_to_keep=columns)
        picked = logits.log_softmax(-1).gather(2, batch.targets[:, columns, None])[..., 0]
        values.append((picked * batch.scored[:, columns]).sum(1))
    return torch.cat(values)


def needed_flops(model: Any, prompts: icl.Prompts, positions: str) -> float:
    """The weight products that the answer needs. Attention's own products are not counted."""
    cfg, block = model.cfg, model.blocks[0]
    keys_values = 2 * cfg.d_model * cfg.d_head * (cfg.n_key_value_heads or cfg.n_heads)
    mlp = sum(weight.numel() for weight in block.mlp.parameters() if weight.ndim == 2)
    layer = keys_values + 2 * cfg.d_model * cfg.d_head * cfg.n_heads + mlp
    distinct = prompts.real.clone()  # tokens with which all prompts start are needed only once
    distinct[1:] &= (prompts.inputs == prompts.inputs[0]).all(0).cumprod(0) == 0
    scored, base = int(prompts.scored.sum()), int(distinct.sum())
    changed = int(((prompts.select(positions).cumsum(1) > 0) & distinct).sum())

    def rest(tokens: int, full_layers: int) -> int:
        return tokens * (full_layers * layer + keys_values) + scored * (layer - keys_values)

    entering = cfg.d_head * cfg.d_model + mlp  # in its own layer, a variant changes one head's share
    total = rest(base, cfg.n_layers - 1) + cfg.n_heads * scored * entering
    total += cfg.n_heads * sum(changed * entering + rest(changed, after) for after in range(cfg.n_layers - 1))
    return 2 * (total + (1 + cfg.n_layers * cfg.n_heads) * scored * cfg.d_model * cfg.d_vocab)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--positions", nargs="+", default=list(JOBS))
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--times", type=int, default=1, help="this many times as many prompts")
    parser.add_argument("--ragged", action="store_true", help="capitals: inputs and answers of many tokens")
    args = parser.parse_args()
    default_rate, best_rate = flop_rates()
    print(f"{machine()}; {default_rate / 1e9:.0f} GFLOP/s by default, {best_rate / 1e9:.0f} at best")
    print(f"The baseline is timed on {SAMPLED_HEADS} heads (each costs the same), at its best batch size.\n")
    print(
        "| Model | Positions | s/prompt | Plain loop | Ratio | Of FLOP limit | Kernels' gain | Difference |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in args.model:
        model = icl.load_model(name)
        task = icl.TextTask.builtin("country-capital") if args.ragged else one_token_task(model)
        layers, total = model.cfg.n_layers, model.cfg.n_layers * model.cfg.n_heads
        sample = [(index * layers // SAMPLED_HEADS, index) for index in range(SAMPLED_HEADS)]
        for positions in args.positions:
            n, shared = JOBS[positions]
            n *= args.times
            prompts = task.prompts(model, n=n, shots=args.shots, shared=shared)
            ours = partial(
                icl.ablate_heads, model, prompts, method="zero", positions=positions, progress=False
            )
            effects = ours(heads=sample)
            plain = partial(plain_head, model, prompts, positions)
            difference = max((plain(h, 8) - effects.baseline - effects.values[h]).abs().max() for h in sample)

            def best_loop(plain: Any = plain, sample: Any = sample, total: int = total) -> float:
                return total * min(
                    seconds(partial(plain, head, size)) for head, size in zip(sample, SIZES, strict=True)
                )

            own_kernels = best_loop()
            with our_kernels(model):
                loop = best_loop()
            took = seconds(ours)
            share = needed_flops(model, prompts, positions) / best_rate / took
            print(
                f"| {name.split('/')[-1]} | {positions} | {took / n:.3f} | {loop / n:.1f} "
                f"| {loop / took:.1f}x | {share:.0%} | {own_kernels / loop:.2f}x | {difference:.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
