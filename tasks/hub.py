"""Problem sets on the Hugging Face hub: the papers' by name, and any other by its id.

Only the columns that we need are fetched: DeepMath's worked solutions and CodeContests' programs
are nearly all of their size. The problems are then kept in $HF_HOME/sparring, so later runs need no
network.
"""

import json
import os
import random
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileSystem, constants
from huggingface_hub.errors import GatedRepoError

from machinery import ranks
from machinery.errors import UserError, first_line
from tasks.columns import plain, tests_of, to_problems, wanted_columns
from tasks.guessing import thinned
from tasks.problem import Problem
from tasks.tables import Row, rows_of

YES_OR_NO = re.compile(r"\W*(?:text\W*)?(?:yes|no|true|false)\W*", re.IGNORECASE)
OPTION_LETTER = re.compile(r"\W*(?:text\W*)?[A-E]\W*")
MANY_RIGHT_OUTPUTS = re.compile(
    r"(?:print|output) any|any of them|any order|interactive"
    r"|(?:multiple|several) (?:\w+ )?(?:answers|solutions)",
    re.IGNORECASE,
)
MOST_TESTS = 30  # of a contest problem: the contest's own come first, then generated ones


def hard_maths(row: dict[str, Any]) -> bool:
    """Every cache slot is sized for the longest question, so the few very long ones go."""
    answer = row["final_answer"]
    return (
        row["difficulty"] >= 8
        and len(row["question"]) <= 1000
        and bool(answer)
        and not YES_OR_NO.fullmatch(answer)
    )


def maths_between(lowest: float, highest: float, row: dict[str, Any]) -> bool:
    """A band of DeepMath.

    Answers that are an option's letter go too: many such questions have lost their options.
    """
    answer = row["final_answer"]
    guessable = not answer or YES_OR_NO.fullmatch(answer) or OPTION_LETTER.fullmatch(answer)
    return lowest <= row["difficulty"] <= highest and len(row["question"]) <= 1000 and not guessable


def easy_code(row: dict[str, Any]) -> bool:
    """Rated 1,500 at most on Codeforces, and with enough tests, of one right output each."""
    if not 0 < row["cf_rating"] <= 1500 or MANY_RIGHT_OUTPUTS.search(row["description"]):
        return False
    return sum(bool(expected.strip()) for _, expected in tests_of(("", row))) >= 5


@dataclass(frozen=True)
class Source:
    repository: str
    files: str = ""  # a pattern for the start of their paths
    keep: Callable[[dict[str, Any]], bool] | None = None
    needs: tuple[str, ...] = ()  # more columns, for `keep`
    most: int | None = None  # a fixed sample of this many distinct questions
    largest_share: float | None = None  # of that sample, that any one answer may have


def deepmath_band(lowest: float, highest: float) -> Source:
    """An answer is held to 2%, so that chance does not take it past 5% of a test of 300."""
    keep = partial(maths_between, lowest, highest)
    return Source(
        "zwhe99/DeepMath-103K",
        "data/",
        keep,
        ("difficulty",),
        most=3000 + 100 + 300,
        largest_share=0.02,
    )


SETS = {
    "deepmath-hard": Source(
        "zwhe99/DeepMath-103K", "data/", hard_maths, ("difficulty",), most=3000 + 100 + 300
    ),
    "deepmath-medium": deepmath_band(5, 6),
    "deepmath-easy": deepmath_band(1, 4),
    "codecontests-easy": Source("deepmind/code_contests", "data/", easy_code, ("cf_rating",)),
    "gsm8k": Source("openai/gsm8k", "main/"),
    "math-500": Source("HuggingFaceH4/MATH-500"),
    "aime24": Source("HuggingFaceH4/aime_2024"),
    "amc23": Source("math-ai/amc23"),
    "aqua": Source("deepmind/aqua_rat", "raw/"),
    "mmlu-stem": Source("TIGER-Lab/MMLU-STEM"),
    "gpqa-diamond": Source("Idavidrein/gpqa", r"gpqa_diamond\."),
}
BENCHMARKS = [name for name, source in SETS.items() if not source.keep]  # MARSHAL's seven


def deepmath_for(parameters: int) -> str:
    """The band that a model of this size should get right some of the time, without thinking."""
    return "deepmath-easy" if parameters < 3e9 else "deepmath-medium"


def find_source(name: str) -> Source:
    for known, source in SETS.items():
        if plain(known) == plain(name):
            return source
    hub_id = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", name)
    if not hub_id or re.search(r"\.(jsonl?|[ct]sv|parquet|txt)$", hub_id[1]) or Path(name).exists():
        raise UserError(
            f"there is no file {name}. Pass a file, a hub id (owner/name), or one of "
            f"{', '.join(SETS)}."
        )
    return Source(hub_id[1], re.escape(hub_id[2] or ""))


def choose_files(paths: list[str], source: Source, split: str) -> list[str]:
    """The data files of one split, in one format.

    A set with no such split gives the one that it has.
    """
    paths = sorted(
        p for p in paths if re.match(source.files, p) and not re.search(r"(^|/)\.|_infos?\.json", p)
    )
    for suffixes in ((".parquet",), (".jsonl",), (".csv", ".tsv"), (".json",)):
        if data := [path for path in paths if path.endswith(suffixes)]:
            parts = (
                [p for p in data if re.search(rf"(^|[\W_]){part}[\W_]", p)]
                for part in (split, "test", "train")
            )
            chosen = next(filter(None, parts), data)
            if len(folders := {path.rpartition("/")[0] + "/" for path in chosen}) > 1:
                raise UserError(
                    f"{source.repository} has several parts. Pick one, as in "
                    f"{source.repository}:{min(folders)}"
                )
            return chosen
    raise UserError(
        f"{source.repository} has no parquet, JSON or CSV file there. Download it, and pass the "
        "file."
    )


def fetch(source: Source, columns: tuple[str, str], split: str) -> list[Row]:
    hub, root = HfFileSystem(), f"datasets/{source.repository}/"
    rows, wanted = [], wanted_columns(*columns, *source.needs)
    try:
        paths = choose_files([path.removeprefix(root) for path in hub.find(root)], source, split)
        ranks.say(f"Fetching {source.repository}, once.")
        with ranks.progress("fetching", len(paths), " files") as bar:
            for path in paths:
                # No reading ahead into other columns.
                with hub.open(root + path, "rb", cache_type="none") as file:
                    read = rows_of(file, f"{source.repository}/{path}", wanted)
                rows += [row for row in read if not source.keep or source.keep(row[1])]
                bar.update()
    except UserError:
        raise
    except Exception as error:  # the hub's client raises many unrelated types
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            fix = (
                f"It is gated: accept its terms at https://huggingface.co/{root[:-1]}, then run "
                "`hf auth login`"
            )
        else:
            fix = (
                "Check the name, your connection and HF_HUB_OFFLINE, or download it elsewhere "
                "and pass the file"
            )
        raise UserError(
            f"the hub did not give {source.repository} ({first_line(error)}). {fix}."
        ) from error
    return rows


def from_hub(name: str, question_column: str, answer_column: str, split: str) -> list[Problem]:
    source, columns = find_source(name), (question_column, answer_column)
    key = repr((source.repository, source.files, source.needs, columns, split))
    if source.largest_share:  # the bands are cut from the same files
        key += plain(name)
    cache = Path(
        constants.HF_HOME,
        "sparring",
        f"{plain(source.repository)}-{sha256(key.encode()).hexdigest()[:12]}.json",
    )
    try:
        return [
            Problem(q, a, tuple(c), tuple(map(tuple, t)))
            for q, a, c, t in json.loads(cache.read_bytes())
        ]
    except (OSError, ValueError, TypeError):  # not yet fetched, or damaged
        problems = to_problems(fetch(source, columns, split), source.repository, *columns)
    if source.keep:
        problems = list(
            {p.question: replace(p, tests=p.tests[:MOST_TESTS]) for p in problems}.values()
        )
        problems = random.Random(0).sample(problems, len(problems))
        if source.most and source.largest_share:
            problems = thinned(problems, source.most, source.largest_share)
        problems = problems[: source.most]
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        unfinished = cache.with_suffix(f".{os.getpid()}")  # several ranks may be writing it
        unfinished.write_text(json.dumps([astuple(problem)[:4] for problem in problems]))
        unfinished.replace(cache)
    except OSError as error:
        ranks.say(
            f"warning: cannot keep the problems in {cache.parent} ({error.strerror}). They will "
            "be fetched again."
        )
    return problems
