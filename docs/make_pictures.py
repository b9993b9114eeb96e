"""Draw the manual's pictures, and print their tables. Most come from the examples on their own pages.

python docs/make_pictures.py [PAGE ...]
"""

import re
import sys
from pathlib import Path
from typing import Any

import interp_icl as icl

DOCS = Path(__file__).parent
EXAMPLES = {
    "own-analysis": {"transfer": "patching-tasks", "neurons": "neurons", "movers": "name-movers"},
    "few-shot": {"classes": "confusion", "curves": "shot-curves"},
    "information-flow": {"lens": "logit-lens", "saliency": "saliency", "overlap": "head-kinds"},
}


def results_of(page: str) -> dict[str, icl.Result]:
    if page == "token-tasks":
        return {
            "formation": icl.study_formation(icl.train("markov", "runs/markov", resume=True))["formation"]
        }
    if page == "grids":
        config = icl.TrainConfig.preset("markov", steps=300, shots=49, log_every=25, log_checkpoints=0)
        return {"grid": icl.train_grid(config, {"model.layers": [1, 2]}, out="runs/depth")}
    names: dict[str, Any] = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)), names)
    return {file: names[name] for name, file in EXAMPLES[page].items()}


if __name__ == "__main__":
    for page in sys.argv[1:] or [*EXAMPLES, "token-tasks", "grids"]:
        for file, result in results_of(page).items():
            result.plot().savefig(DOCS / f"{file}.png", dpi=90)
            print(result.to_frame().to_string())
