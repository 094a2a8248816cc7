"""Each task of reasoning-gym, as gym-NAME. It needs `pip install reasoning-gym`.

python train_agon.py --plugin examples/gym_tasks.py --data gym-chain_sum --difficulty 1

--difficulty 1 is the easiest level of a task's own curriculum, and most have four levels. The
answer goes in a box, and the task's own scorer grades it. Some scorers would run the model's answer
as code, so their tasks are left out. A few, such as sokoban, take minutes to make their problems.
"""

import inspect
import re
from functools import partial
from typing import Any

from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import CURRICULA, DATASETS

from problems import TASKS, Problem, Task

SIZE = 3000
RUNS_TEXT = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
SCORERS: dict[tuple[str, str], Any] = {}  # by task and question, as a scorer needs its whole entry


def problems(name: str, difficulty: int) -> list[Problem]:
    curriculum = CURRICULA[name]()
    curriculum.set_global_level(difficulty - 1)
    dataset = DATASETS[name][0](curriculum.generate_configuration({"seed": 0, "size": SIZE}))
    entries = {entry["question"]: entry for entry in dataset}
    for question, entry in entries.items():
        SCORERS[name, question] = partial(dataset.score_answer, entry=entry)
    return [Problem(question, str(entry["answer"] or "")) for question, entry in entries.items()]


def grade(name: str, problem: Problem, answer: str) -> float:
    scorer = SCORERS[name, problem.question]
    try:
        return scorer(answer.strip())
    except Exception:  # some raise on an answer that they cannot parse
        return 0


def is_safe(kind: Any) -> bool:
    if kind.score_answer is ProceduralDataset.score_answer:
        return True
    return not RUNS_TEXT.search(inspect.getsource(inspect.getmodule(kind.score_answer) or kind))


for name in CURRICULA:
    if is_safe(DATASETS[name][0]) and name != "game_of_life_halting":  # that one pays any answer
        TASKS[f"gym-{name}"] = Task(partial(problems, name), grade=partial(grade, name))
