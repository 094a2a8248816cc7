"""A supervised warm start, which does for the lab's Agon model what pretraining does for Qwen3.

With random weights no reply is ever right, so there is nothing to reinforce. The model therefore
first imitates the teachers of tasks/puzzles.py:

    loss = −mean log π(the teacher's token | everything before it)

Half of the examples have a draft to read, withheld as in a duel. Every method in the lab starts
from the one model that this makes.
"""

import random
from pathlib import Path

import torch
from safetensors.torch import save_file

from engine.requests import Sample
from forms import BOX
from grpo import token_logprobs
from machinery import ranks
from machinery.chat import Chat
from problems import Problem
from reply import Turn
from rival import prompt, withhold
from tasks.puzzles import PUZZLES, WORK_TOKENS, Puzzle, Words
from training.weights import load_model

STEPS, BATCH, LR = 3500, 48, 3e-3
MIX = {"search": 3, "chain": 1, "digit": 1}  # the harder a puzzle is to learn, the more examples


def answer_of(rationale: Words) -> str:
    return [word for word in rationale if word.isdigit()][-1]


def teacher_draft(puzzle: Puzzle, problem: Problem, rng: random.Random) -> str:
    """What a challenger would be shown, had the teacher drafted."""
    words = puzzle.teacher(problem.question.split(), [], rng)[:WORK_TOKENS]
    return withhold(Turn((), rationale=" ".join(words), answer=answer_of(words)), problem)


def demonstration(chat: Chat, puzzle: Puzzle, problem: Problem, rng: random.Random) -> Turn:
    """The teacher's reply, as the turn that guided decoding would record. A word is a token."""
    draft = None
    if rng.random() < 0.5:
        # Some drafts are another problem's, so that the shuffled-drafts control is nothing new.
        drafted = puzzle.new(rng) if rng.random() < 0.1 else problem
        draft = teacher_draft(puzzle, drafted, rng)
    budget = WORK_TOKENS * rng.choice((1, 1, 2))  # GRPO is also tested at twice the length
    words = puzzle.teacher(problem.question.split(), (draft or "").split(), rng)[:budget]

    turn = Turn(chat.prompt(prompt(problem, draft), think=False))

    def write(ids: tuple[int, ...]) -> None:
        for token in ids:
            turn.samples.append(Sample(len(turn.prompt) + len(turn.reply), token, 0.0))
            if token not in chat.end_ids:
                turn.reply.append(token)

    write(chat.encode(" " + " ".join(words)))
    if len(words) < budget:
        write((chat.tokenizer.eos_token_id,))
    turn.reply += chat.encode("\n" + BOX.opener)  # guidance writes this, so it is not learned
    write(chat.encode(answer_of(words) + BOX.closer))
    return turn


def warm_start(folder: Path) -> None:
    """Train the model in `folder`, and write its weights back."""
    chat, model = Chat(folder), load_model(folder, torch.device("cpu"), torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.98), fused=True)
    rng = random.Random(0)
    # No question that a run trains or is tested on is ever seen here.
    kept_out = {problem for puzzle in PUZZLES.values() for problem in puzzle.problems()}

    with ranks.progress("warm start", STEPS, " steps") as bar:
        for step in range(STEPS):
            # One puzzle at a time, so that the rows of a batch have much the same length.
            [name] = rng.choices(list(MIX), list(MIX.values()))
            problems = [PUZZLES[name].new(rng) for _ in range(BATCH)]
            unseen = [problem for problem in problems if problem not in kept_out]
            turns = [demonstration(chat, PUZZLES[name], problem, rng) for problem in unseen]

            loss = -token_logprobs(model, turns, temperature=1.0)[:, 0].mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = LR * min((step + 1) / 100, 1, 3 * (1 - step / STEPS))
            optimizer.step()
            bar.update()

    weights = {name: weight[part].detach().clone() for name, (weight, part) in model.blocks.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
