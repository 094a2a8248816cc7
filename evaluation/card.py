"""An export's model card: what it is, what it scored, and how to load it."""

import json
import re
from collections import ChainMap
from pathlib import Path

from evaluation.settings import deciding_flags
from evaluation.tables import as_markdown
from sparring.run.folder import PATH_FLAGS
from sparring.run.history import changes_in
from sparring.run.stored import StoredRun
from sparring.system.flags import option

RESULTS = r"eval/(\w+/(exploitability|nash_conv|\w+/return)|(validation/|[ab]/|draft_)?pass@1)"
LOADING = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer  # version 5 or later

model = AutoModelForCausalLM.from_pretrained("THIS_FOLDER", dtype="{dtype}")
tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")
```

By default vLLM casts fp32 weights down, which rounds small changes away. This command does not:

```bash
vllm serve THIS_FOLDER --dtype {dtype}
```"""
SERVING = """```bash
vllm serve BASE_MODEL --enable-lora --max-lora-rank {rank} --lora-modules trained=THIS_FOLDER
```"""


def shown(name: str, value: object) -> str:
    """A card is for sharing, so it holds no local path."""
    is_local = name in PATH_FLAGS and Path(str(value)).is_absolute()
    return Path(str(value)).name if is_local else str(value)


def model_card(run: StoredRun, adapter: str, dtype: str, alone: bool) -> str:
    flags = {name: shown(name, x) for name, x in deciding_flags(run).items() if x != ""}
    base = flags.get("rival_model", flags["model"]) if adapter == "b" else flags["model"]
    step = run.flags["steps"] if run.unfinished_step is None else run.unfinished_step
    facts = {
        "base": base,
        "revision": run.config.get("bases", {}).get(adapter, {}).get("revision") or "",
        "method": f"{flags['method']}, adapter {adapter}" if "method" in flags else "MARSHAL",
        "data": flags.get("data") or flags["games"],
        "step": ", ".join([run.out_of_its_steps(step), *changes_in(run.config)]),
        "commit": run.config.get("commit") or "",
    }
    first, last = (ChainMap(*(x for x in run.metrics if x["step"] == n)) for n in (0, step))
    results = [["", "at step 0", f"at step {step}"]]
    for key in filter(re.compile(RESULTS).fullmatch, first | last):
        values = (line.get(key) for line in (first, last))
        results.append([key[5:], *("-" if x is None else f"{x:.3f}" for x in values)])
    notes = "These are the run's own evaluations, with one seed."
    if "method" in flags:
        notes += " `pass@1` is the second reply's, and `draft_pass@1` the first's."
    if run.flags.get("exchange") == "latent":
        notes += " The rivals exchanged keys and values, which other libraries cannot pass on."
    settings = [[option(name), x] for name, x in (flags | {"seed": str(run.flags["seed"])}).items()]
    serving = SERVING.format(rank=max(run.flags["lora_rank"], 8))
    sections = [
        f"---\nbase_model: {json.dumps(base)}\n---" if "/" in base else "",
        "# A model trained with sparring",
        as_markdown([["", ""], *([name, fact] for name, fact in facts.items() if fact)]),
        f"## Results\n\n{notes}\n\n{as_markdown(results)}",
        "## Loading",
        serving if alone else LOADING.format(dtype=dtype),
        "`seen_questions.txt`, if it is here, keeps the training questions out of later tests.",
        f"## Settings\n\n{as_markdown([['flag', 'value'], *settings])}",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
