"""Run the examples of own-analysis.md on GPT-2, draw their pictures, and print their tables."""

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
PICTURES = {"transfer": "patching-tasks.png", "neurons": "neurons.png", "movers": "name-movers.png"}

if __name__ == "__main__":
    names: dict[str, Any] = {}
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (DOCS / "own-analysis.md").read_text(), re.DOTALL)), names
    )
    for name, file in PICTURES.items():
        names[name].plot().savefig(DOCS / file, dpi=90)
        print(names[name].to_frame().to_string())
