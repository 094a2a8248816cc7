"""--pilot, and the warnings of a run that goes wrong. A stand-in writes the replies; the update is real."""

import json
import random
import re

import pytest

import train_agon
import train_marshal
from sampler import Completion, Sampler
from tests.kit import chat_of
from tests.test_trainers import arguments, refusal

END = "<|im_end|>"


@pytest.fixture
def model_writes(tiny, monkeypatch):
    """Make the sampler return `write(prompt, rng)`, cut at the request's budget."""

    def install(write):
        chat = chat_of(tiny)

        def generate(self, writers, adapter, sampling):
            for writer in writers:
                request = next(writer)
                try:
                    while True:
                        rng = random.Random(request.seed)
                        ids = [rng.choice(request.choices)] if request.choices else None
                        ids = ids or list(chat.encode(write(chat.decode(request.ids), rng)))[: request.budget]
                        request = writer.send(Completion(ids, [-6.0] * len(ids)))
                except StopIteration:
                    pass

        monkeypatch.setattr(Sampler, "generate", generate)

    return install


def solver(skill):
    def write(prompt, rng):
        n = int(re.findall(r"Twice (\d+)", prompt)[-1])
        answer = 2 * n + (rng.random() >= skill)
        return f"{answer}}}" if prompt.endswith("{") else rf"We add {n} + {n} and get \boxed{{{answer}}}{END}"

    return write


def agon_arguments(tiny, tmp_path, extra, numbers=range(1, 60)):
    rows = [{"question": f"Row {index}: Twice {n}?", "answer": 2 * n} for index, n in enumerate(numbers)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    flags = f"--data {tmp_path / 'p.json'} --problems 4 --group-size 4 --work-tokens 60 --answer-tokens 6 {extra}"
    return arguments(train_agon, tiny, tmp_path / "run", flags)


def unhealthy(trainer, argv, capsys):
    """Each unhealthy figure's name, and its fix."""
    with pytest.raises(SystemExit) as stop:
        trainer.main(argv)
    assert stop.value.code == 3
    return dict(re.findall(r"(?m)^  (\S.*?)  .*\n +\^ unhealthy: (.*)", capsys.readouterr().out))


def test_a_healthy_pilot_prints_every_figure_and_stores_nothing(tiny, tmp_path, capsys, model_writes):
    model_writes(solver(0.5))
    train_agon.main(agon_arguments(tiny, tmp_path, "--pilot --steps 100"))
    printed = capsys.readouterr().out
    figures = (
        "accuracy",
        "constant answer",
        "cut off in the rationale",
        "cut off in the answer",
        "groups with a signal",
    )
    assert all(figure in printed for figure in (*figures, "tokens a second", "peak memory", "hours for 100 steps"))
    assert "looks healthy" in printed and "evaluation at" not in printed and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "skill, extra, numbers, figure, flag",
    [
        (0.5, "", [0] * 50 + [*range(9)], "constant answer", "--data"),
        (0.5, "--work-tokens 9", range(1, 60), "cut off in the rationale", "--work-tokens"),
        (0.0, "", range(1, 60), "accuracy", "easier --data"),
        (1.0, "", range(1, 60), "groups with a signal", "harder --data"),
    ],
    ids=["one answer", "cut off", "too hard", "too easy"],
)
def test_the_pilot_stops_a_wasted_night(tiny, tmp_path, capsys, model_writes, skill, extra, numbers, figure, flag):
    model_writes(solver(skill))
    found = unhealthy(train_agon, agon_arguments(tiny, tmp_path, f"--pilot {extra}", numbers), capsys)
    assert flag in found[figure] and len(found) == 1 + (skill == 0)
    assert not (tmp_path / "run").exists()


def test_marshal_s_pilot(tiny, tmp_path, capsys):
    argv = arguments(train_marshal, tiny, tmp_path / "run", "--games kuhn --episodes 16 --pilot")
    train_marshal.main(argv)
    assert "looks healthy" in capsys.readouterr().out
    assert (
        "--think-tokens" in unhealthy(train_marshal, [*argv, "--think-tokens", "3"], capsys)["cut off in the thought"]
    )
    assert "--decoding guided" in unhealthy(train_marshal, [*argv, "--decoding", "free"], capsys)["forfeits"]
    assert "Leave out --resume" in refusal(train_marshal, [*argv, "--resume"]) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "later, warning",
    [
        (solver(0.5), None),
        (lambda *_: rf"We add them all up and get \boxed{{7}}{END}", "gives the same answer"),
        (lambda _, rng: rf"It is \boxed{{{rng.randrange(99)}}}{END}", "with no work"),
    ],
    ids=["healthy", "one answer", "no work"],
)
def test_a_run_gives_the_figures_once_and_warns_of_a_collapse(tiny, tmp_path, capsys, model_writes, later, warning):
    def write(prompt, rng):
        log = tmp_path / "run/metrics.jsonl"
        return (later if log.read_text().count("\n") > 1 else solver(0.5))(prompt, rng)

    model_writes(write)
    train_agon.main(agon_arguments(tiny, tmp_path, "--steps 6 --problems 3"))
    printed = capsys.readouterr().out
    assert printed.count("groups with a signal") == 1 and printed.index("step 1/6") < printed.index("peak memory")
    collapses = re.findall(r"warning: since step 2, nearly every reply (.*)", printed)
    assert len(collapses) == bool(warning) and all(warning in text for text in collapses)
