"""Reward functions: called as TRL calls them, their place in Agon's rewards, and their faults."""

import asyncio
import json
import math
import re
from functools import partial

import numpy as np
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

import sparring
from problems import Problem, Prompt, Task
from reply import Turn
from rival import METHODS, Duel, grade, play_duels, prompt, reward, set_advantages
from sparring.data.tasks import load_prompts
from sparring.run import reward_files
from sparring.run.functions import fingerprint_of_function
from tests.kit import scripted
from verifier import Judge

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a pet."},
    {"role": "assistant", "content": "A cat."},
]


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def has_letter(completions, letter, **others):
    return [
        None if wanted is None else float(text_of(completion).count(wanted))
        for completion, wanted in zip(completions, letter, strict=True)
    ]


def brevity(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **others):
    log_metric("replies", len(completions))
    log_extra("length", list(map(len, completion_ids)))
    pairs = zip(prompts, completion_ids, strict=True)
    return np.array([-len(ids) / 3 - len(str(asked)) for asked, ids in pairs])


async def first_id(completion_ids, weight, **others):
    await asyncio.sleep(0)
    return [ids[0] % 7 * w["by"] for ids, w in zip(completion_ids, weight, strict=True)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("functions", [[has_letter, brevity, first_id], [has_letter]])
def test_scores_and_advantages_are_those_of_trl_s_trainer(is_chat, functions, tiny, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = []
    for index, letter in enumerate(["w", None, "1"]):
        text = f"Say {10**index}.\n"
        asked = [*CHAT, {"role": "user", "content": text}] if is_chat else text
        rows.append({"prompt": asked, "letter": letter, "weight": {"by": index + 0.5}})
    file = write_rows(tmp_path / "rows.jsonl", rows)
    config = trl.GRPOConfig(
        str(tmp_path),
        num_generations=4,
        per_device_train_batch_size=12,
        max_completion_length=6,
        use_cpu=True,
        bf16=False,
        report_to="none",
        scale_rewards="none",
    )
    data = datasets.Dataset.from_json(file, cache_dir=str(tmp_path))
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(tiny), list(functions), config, data
    )
    torch.manual_seed(0)
    theirs = trainer._generate_and_score_completions([row for row in data for _ in range(4)])

    # The same replies, through our sampler's interface.
    kept = zip(theirs["completion_ids"].tolist(), theirs["completion_mask"].sum(1), strict=True)
    policy = scripted(tiny, *(ids[:length] for ids, length in kept), work=6)
    problems = load_prompts(file)
    judge = Judge(problems, rewards={function.__name__: function for function in functions})
    duels = [Duel(problem, 0) for problem in problems for _ in range(4)]
    for duel, turn in zip(duels, policy.reply([duel.request() for duel in duels]), strict=True):
        duel.turns.append(turn)
    grade(duels, judge)
    for first in (0, 4, 8):
        reward(duels[first : first + 4], METHODS["grpo"])
        set_advantages(duels[first : first + 4], METHODS["grpo"], divide=False)

    for function in functions:
        ours = [duel.draft.logged.get(f"rewards/{function.__name__}", math.nan) for duel in duels]
        expected = list(trainer._logs["rewards"][function.__name__])
        assert ours == pytest.approx(expected, nan_ok=True)
        assert len(set(expected[:4] + expected[8:])) > 1
    halves = [duel.draft.advantage / 2 for duel in duels]  # our reward is twice the score
    assert halves == pytest.approx(theirs["advantages"].tolist(), abs=1e-4)


def test_the_model_gets_the_chat_and_nothing_of_ours(tiny, tmp_path):
    rows = [{"prompt": [*CHAT, {"role": "user", "content": "Another?"}]}, {"prompt": "Hi"}]
    chat, text = load_prompts(write_rows(tmp_path / "rows.jsonl", rows))
    assert prompt(text) == (("user", "Hi"),)
    assert prompt(chat) == (*((x["role"], x["content"]) for x in CHAT), ("user", "Another?"))
    [own] = Task(lambda: [chat], system_prompt="Ours.", rewards={"x": len}).all_problems
    assert prompt(own) == (("system", "Ours."), *prompt(chat)[1:])
    assert len({own.digest, chat.digest, Prompt("Another?", "").digest}) == 3

    seen = []

    def spy(completions):
        seen[:] = completions
        return [0] * len(completions)

    replies = ["hm</think>", "A dog, as", "no</think>", "A fish.<|im_end|>"]
    policy = scripted(tiny, *replies, think=9, work=len(scripted(tiny).chat.encode("A dog, as")))
    judge = Judge([text], rewards={"spy": spy})
    [duel] = play_duels(policy, policy, METHODS["agon"], judge, [Duel(text, 0)])
    assert seen == ["A dog, as", "A fish."]  # no thought, and no box after a reply that ran out
    assert duel.challenge.shown == "A dog, as"


def scored_duels(*pairs):
    def turn(score):
        return Turn((), correct=score or 0, is_scored=score is not None)

    duels = [Duel(Prompt("?", ""), 0, list(map(turn, pair))) for pair in pairs]
    reward(duels, METHODS["agon"])
    set_advantages(duels, METHODS["agon"])
    return duels


def test_a_challenger_earns_a_bonus_only_by_scoring_higher():
    duels = scored_duels((-3, -1), (5, 5), (5, 2), (None, 4), (1, None))
    assert [duel.draft.reward for duel in duels[:3]] == [-6, 10, 10]
    assert [duel.challenge.reward for duel in duels[:4]] == [-2 + 2, 10, 4, 8]
    assert duels[3].draft.advantage == duels[4].challenge.advantage == 0
    assert sum(duel.challenge.advantage for duel in duels) == pytest.approx(0)


def test_agon_s_advantages_do_not_depend_on_the_scale_of_the_scores():
    pairs = [(0.1, 0.9), (0.5, 0.5), (1.0, 0.2), (0.0, 0.3)]
    plain = scored_duels(*pairs)
    moved = scored_duels(*[(40 * a - 70, 40 * b - 70) for a, b in pairs])
    for one, other in zip(plain, moved, strict=True):
        assert [t.advantage for t in one.turns] == pytest.approx([t.advantage for t in other.turns])


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda completions: [1 / 0], r"raised ZeroDivisionError .* line \d+"),
        (lambda completions: [x[0]["content"] for x in completions], "each completion is a str"),
        (lambda completions: [1.0], "gave 1 scores for 2 completions"),
        (lambda completions: 1.0, "gave 1.0. Have it return a list"),
        (lambda completions: None, "gave None. Have it return a list"),
        (lambda completions: [math.nan, 1], "gave nan for the completion"),
        (lambda completions: [1, math.inf], "gave inf"),
        (lambda completions: ["1", "1"], "gave '1'"),
        (lambda completions: torch.ones(2, 2), r"gave \[1.0, 1.0\]"),
        (lambda completions, solution: solution, "needs 'solution', but there are only answer"),
    ],
)
def test_a_faulty_function_is_named_by_its_trial(function, words):
    with pytest.raises(sparring.UserError, match=f"the reward function mine .*{words}"):
        Judge([Problem("One?", "1"), Problem("Two?", "2")], rewards={"mine": function})


@pytest.mark.parametrize(
    "result", [[True, 0], (1, 0.0), torch.tensor([1.0, 0.0]), [np.float32(1), torch.tensor(0)]]
)
def test_scores_may_come_in_any_usual_type(result):
    problems = [Prompt("One?", ""), Prompt("Two?", "")]
    judge = Judge(problems, rewards={"mine": lambda completions: result})
    assert judge.of_turns(problems, [Turn(()), Turn(())]) == [1.0, 0.0]


def test_a_function_cannot_change_the_data_and_knows_the_step():
    def greedy(words, trainer_state):
        return [len(x.pop()) + trainer_state.global_step / trainer_state.max_steps for x in words]

    problems = [Prompt("?", "", columns={"words": ["a", "bcd"]})]
    judge = Judge(problems, rewards={"greedy": greedy})
    assert judge.at_step(6, 10).of_turns(problems * 2, [Turn(()), Turn(())]) == [3.5, 3.5]
    assert judge.of_turns(problems, [Turn(())]) == [3]


def test_a_passed_function_is_known_by_its_code_and_by_what_that_names():
    def fingerprint(source):
        names = {"__name__": "notebook", "re": re, "partial": partial}
        exec(source, names)
        return fingerprint_of_function(names["score"])

    source = """
LIMIT, WORD = 3, re.compile("cat")
def helper(text): return len(text) < LIMIT and WORD.search(text)
class Scorer:
    def __init__(self, weight): self.weight = weight
    def __call__(self, completions, bonus): return [self.weight * helper(x) for x in completions]
score = partial(Scorer(2), bonus={"a", "b"})
"""
    assert fingerprint(source) == fingerprint(f"seed = 1\n\n{source}")
    edits = [("3", "4"), ("cat", "dog"), ("<", ">"), ("(2)", "(5)"), ('"b"', '"c"'), ("*", "+")]
    assert len({fingerprint(source), *(fingerprint(source.replace(*x)) for x in edits)}) == 7


def test_functions_of_one_name_are_told_apart():
    places = reward_files.load([lambda completions: [1], lambda completions: [2], brevity])
    functions = reward_files.functions_of(places)
    assert list(functions) == ["lambda", "lambda_2", "brevity"]
    assert functions["lambda_2"]([]) == [2]


@pytest.mark.parametrize(
    "given, words",
    [
        ("FILE", "is not FILE:FUNCTION"),
        ("FILE:long", "has no function long. It has: short"),
        ("missing.py:short", "cannot read"),
        (3, "no reward function"),
        (torch.nn.Linear(1, 1), "no reward function"),
    ],
)
def test_a_reward_that_cannot_be_found_is_refused(given, words, tmp_path):
    (tmp_path / "mine.py").write_text("def short(completions): ...")
    if isinstance(given, str):
        given = given.replace("FILE", str(tmp_path / "mine.py"))
    with pytest.raises(sparring.UserError, match=words):
        reward_files.load(given)


ROWS = [
    {"prompt": "Say, é", "words": ["a", "b"], "most": 3, "code": "007"},
    {"prompt": "Say 2", "words": ["c"], "most": None, "code": "12"},
]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "semicolons", "parquet", "xlsx"])
def test_every_kind_of_file_gives_the_same_columns(kind, tmp_path):
    file = tmp_path / f"rows.{kind}"
    cells = [[str(x) if isinstance(x, list) else x for x in row.values()] for row in ROWS]
    if kind == "jsonl":
        write_rows(file, [ROWS[0], {}, {k: x for k, x in ROWS[1].items() if x is not None}])
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file)
    elif kind == "xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for line in (["My prompts"], list(ROWS[0]), *cells):
            book.active.append(line)
        book.save(file)
    else:
        lines = [["My prompts"], list(ROWS[0]), [], *cells, ["Total", "", 3, ""]]
        separator = "," if kind == "csv" else ";"
        text = "\r\n".join(separator.join(f'"{x or ""}"' for x in line) for line in lines)
        file.write_text(text, encoding="utf-8-sig")
    assert [problem.columns for problem in load_prompts(str(file))] == ROWS


@pytest.mark.parametrize(
    "row, words",
    [
        ({"prompt": CHAT}, "line 1: the chat ends with a message from 'assistant'"),
        ({"prompt": [{"role": "tool", "content": "x"}]}, "line 1: the prompt cannot be read"),
        ({"prompt": {"text": "x"}}, "line 1: the prompt cannot be read"),
        ({"topic": "x", "words": 1}, "which of 'topic', 'words' holds the prompts"),
        ({"prompt": "", "words": 1}, "'prompt' is empty"),
    ],
)
def test_a_row_that_is_no_prompt_is_refused(row, words, tmp_path):
    with pytest.raises(sparring.UserError, match=words):
        load_prompts(write_rows(tmp_path / "rows.jsonl", [row]))


@pytest.mark.parametrize(
    "source",
    [
        "import numpy; kept = numpy.array([1.0, {0}])",
        "import torch; kept = torch.tensor([1, {0}], dtype=torch.bfloat16)",
        "import argparse; kept = argparse.Namespace(weights=[1, {0}])",
        "import re; kept = re.compile('{0}').search",
        "class Kept:\n  @property\n  def weight(self): return {0}\nkept = Kept()",
        "class Kept:\n  __slots__ = ('weight',)\nkept = Kept(); kept.weight = {0}",
    ],
)
def test_any_value_that_a_passed_function_names_is_part_of_it(source):
    def fingerprint(number):
        names = {"__name__": "notebook"}
        exec(f"{source.format(number)}\ndef score(): return kept", names)
        return fingerprint_of_function(names["score"])

    assert fingerprint(2) == fingerprint(2) != fingerprint(9)


def test_a_file_that_is_imported_inside_a_function_is_part_of_it(tmp_path):
    (tmp_path / "lazy.py").write_text("def score(completions):\n    from lazy_aid import WEIGHT")
    found = []
    for weight in (1, 1, 2):
        (tmp_path / "lazy_aid.py").write_text(f"WEIGHT = {weight}")
        found += reward_files.fingerprints(reward_files.load(f"{tmp_path}/lazy.py:score"))
    assert found[0] == found[1] != found[2]
