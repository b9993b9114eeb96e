"""Published experiments on language models, for docs/claims.md.

python analyses/few_shot.py STUDY [MODEL ...]
"""

import argparse
from pydoc_data.topics import topics

import torch

import interp_icl as icl

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
CLASSIFICATION = ["animal-or-country", "topic"]
WORD_TASKS = ["antonym", "country-capital", "past-tense", "capitalize", "first-letter", "next-number"]
TEMPLATE = "Text: {x}\nLabel: {y}\n\n"
LAYERS = 5


def classification_prompts(model, **drawing):
    for name in CLASSIFICATION:
        print(f"\n-- {name}")
        yield icl.TextTask.builtin(name).prompts(model, template=TEMPLATE, **drawing)


def zhao(model):
    """Does calibration raise accuracy, and lower its spread over sets of demonstrations?"""
    for prompts in classification_prompts(model, n=64, shots=4, sets=16):
        print(icl.classify(model, prompts))


def min_(model):
    """Do wrong labels cost little?"""
    for prompts in classification_prompts(model, n=64, shots=16):
        print(icl.wrong_labels(model, prompts).to_frame().round(3).to_string(index=False))


def pan(model):
    """Does only learning grow with the number of demonstrations?"""
    for prompts in classification_prompts(model, n=96, shots=16, balanced=True):
        curves = icl.error_curves(model, prompts, shots=[0, 4, 8, 16])
        print(curves, curves.sel(shots=16) - curves.sel(shots=4), sep="\n")


def wang(model):
    """Do labels gather their text early, and does the last token read them late?"""
    depth = len(model.blocks)
    early, late = range(LAYERS), range(depth - LAYERS, depth)
    earlier_text = "inputs+template"
    pairs = [("labels", earlier_text), ("inputs.last", earlier_text), ("last", "labels")]
    for name in CLASSIFICATION:
        task = icl.TextTask.builtin(name)
        prompts = task.prompts(model, 64, len(task.labels), balanced=True, template=TEMPLATE)
        print(f"\n-- {name}")
        saliency = icl.attention_saliency(model, prompts, pairs=[pairs[0], pairs[2]])
        by_half = torch.stack([saliency.values[0, list(layers)].mean(0) for layers in (early, late)])
        shares = by_half / by_half.sum(1, keepdim=True)
        labels = {"layers": ["first five", "last five"], "attention": saliency.columns}
        print(icl.Values(shares, labels, name="share of saliency", prompts=prompts))
        blocked = icl.knock_out(model, prompts, pairs, layers=[early, late], metric="kl")
        first, last = blocked.rows
        labels_early = blocked.sel(layer=first, attention=blocked.columns[0])
        print(blocked)
        print(labels_early - blocked.sel(layer=last, attention=blocked.columns[0]))
        print(labels_early - blocked.sel(layer=first, attention=blocked.columns[1]))


def kinds(model):
    """Olsson et al., and Yin and Steinhardt: which kind of head carries which kind of learning?"""
    texts = list(topics.values())  # the manual that comes with Python
    prompts = icl.mixed_prompts([icl.TextTask.builtin(name).prompts(model, 40, 10) for name in WORD_TASKS])
    print(icl.icl_score(model, texts, n=24))
    print(icl.study_head_kinds(model, prompts, texts=texts, passages=24))
    print("\n-- With each head's mean over the tasks themselves")
    print(icl.study_head_kinds(model, prompts, reference=prompts)["few_shot"])


STUDIES = {"zhao": zhao, "min": min_, "pan": pan, "wang": wang, "kinds": kinds}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    for model_name in arguments.models:
        print(f"\n== {model_name}", flush=True)
        STUDIES[arguments.study](icl.load_model(model_name))
