"""The docs' recipes run, their commands parse, and the package holds every file."""

import re
import shlex
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest

from advantage import ESTIMATORS
from evaluation.__main__ import COMMANDS
from games import GAMES
from rival import METHODS
from tests.kit import lines
from tests.test_trainers import lenient_judge  # noqa: F401
from training.command_line import Parser

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
RECIPES = re.findall(r"\n## (.*?)\n.*?```python\n(.*?)```\s+Flags: `(.*?)`", PAGES[ROOT / "docs/recipes.md"], re.DOTALL)


@pytest.mark.parametrize("title, code, flags", RECIPES, ids=[recipe[0] for recipe in RECIPES])
def test_a_recipe_trains(title, code, flags, tiny, tmp_path, monkeypatch):
    small = (
        "--episodes 8 --eval-games 2"
        if "marshal" in code
        else "--problems 1 --eval-problems 2 --validation-problems 2 --work-tokens 2"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recipe", *f"{flags} {small} --model {tiny} --steps 1 --out run".split()])
    with patch.dict(GAMES), patch.dict(ESTIMATORS), patch.dict(METHODS):
        exec(code, {"__name__": "__main__"})
    step = lines(tmp_path / "run/metrics.jsonl")[1]
    assert len(RECIPES) == 4 and step.get("grad_norm", step.get("a/grad_norm")) > 0


def test_every_command_in_the_docs_parses(monkeypatch):
    class Parsed(Exception):
        pass

    def stop_after_parsing(parser, argv=None, parse=Parser.parse_args):
        parse(parser, argv)
        raise Parsed

    monkeypatch.setattr(Parser, "parse_args", stop_after_parsing)
    text = "\n".join(PAGES.values()).replace("\\\n", " ").replace("$seed", "0")
    commands = re.findall(r"python (?:-m )?((?:train_|evaluation\.|bench\.)\w+)(?:\.py)?([^`#\n|]*)", text)
    for trainer, rows in re.findall(r"`python (train_\w+)\.py --preset paper` and \|\n(.*?)\n\n", text, re.DOTALL):
        commands += [(trainer, flags) for flags in re.findall(r"`(--.*?)`", rows)]
    assert len(commands) > 40
    for module, flags in commands:
        monkeypatch.setattr(sys, "argv", [module, *shlex.split(flags)])
        with pytest.raises(Parsed):
            import_module(module).main()


def test_links_in_the_docs_lead_somewhere():
    for path, text in PAGES.items():
        assert all((path.parent / link).exists() for link in re.findall(r"\]\((?!https:)([^)#]+)", text)), path


def test_the_package_and_the_reading_order_hold_every_file():
    project, modules = tomllib.loads((ROOT / "pyproject.toml").read_text()), {path.stem for path in ROOT.glob("*.py")}
    setuptools = project["tool"]["setuptools"]
    assert set(setuptools["py-modules"]) == modules
    assert set(setuptools["packages"]) == {p.parent.name for p in ROOT.glob("*/__init__.py")} - {"bench", "tests"}
    listed = set(re.findall(r"\| `(\w+)\.py` \|", PAGES[ROOT / "README.md"]))
    assert listed == modules | {path.stem for path in ROOT.glob("machinery/[!_]*.py")}
    assert setuptools["dynamic"]["dependencies"] == {"file": ["requirements.txt"]}  # so the two cannot drift apart
    targets = [*project["project"]["scripts"].values(), *(f"evaluation.{command}:main" for command in COMMANDS)]
    assert all(callable(getattr(import_module(t.split(":")[0]), t.split(":")[1])) for t in targets)
