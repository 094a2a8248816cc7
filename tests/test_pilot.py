"""--pilot, and the warnings of a run that goes wrong, mostly with a stand-in for the model."""

import json
import math
import random
import re
import shlex
from unittest.mock import Mock

import pytest

import train_agon
import train_marshal
from games import GAMES
from sampler import Completion, Sampler
from sparring.fast.scheduler import FastSampler
from sparring.game_tools.catalog import FURTHER_GAMES
from sparring.system.hardware import MOST_LOGPROB_GAP
from tests.kit import chat_of
from tests.trainers import QUICK_KUHN, arguments, refusal, train

END = "<|im_end|>"


@pytest.fixture
def model_writes(tiny, monkeypatch):
    """Make the sampler return `write(prompt, rng)`, cut at the request's budget."""

    def install(write):
        chat = chat_of(tiny)

        def serve(self, requests, sampling):
            completions = []
            for request in requests:
                rng = random.Random(request.seed)
                ids = [rng.choice(request.choices)] if request.choices else None
                ids = (
                    ids
                    or list(chat.encode(write(chat.decode(request.ids), rng)))[: request.max_tokens]
                )
                completions.append(Completion(ids, [-6.0] * len(ids)))
            return completions

        for name, method in {"run": Sampler.run, "generate": serve, "choose": serve}.items():
            monkeypatch.setattr(FastSampler, name, method)
        # What is written for it has no true log-probs.
        monkeypatch.setattr("sparring.loading.policies.disagreement", lambda *_: "")
        monkeypatch.setitem(MOST_LOGPROB_GAP, "float32", math.inf)

    return install


def solver(skill):
    def write(prompt, rng):
        if sums := re.findall(
            r"What is ([-+\d ]+)", prompt
        ):  # it gets half of --data arithmetic right
            n = 0
            answer = sum(map(int, re.findall(r"-?\d+", sums[-1].replace(" ", ""))))
            if rng.random() < 0.5:
                answer += 1
        else:
            n = int(re.findall(r"Twice (\d+)", prompt)[-1])
            answer = 2 * n if rng.random() < skill else 2 * n + 1
        return (
            f"{answer}}}"
            if prompt.endswith("{")
            else rf"We add {n} + {n} and get \boxed{{{answer}}}{END}"
        )

    return write


def agon_arguments(tiny, tmp_path, extra, numbers=range(1, 60)):
    rows = [
        {"question": f"Row {index}: Twice {n}?", "answer": 2 * n} for index, n in enumerate(numbers)
    ]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    sizes = "--problems 4 --group-size 4 --work-tokens 60 --answer-tokens 6"
    flags = f"--data {tmp_path / 'p.json'} {sizes} {extra}"
    return arguments(train_agon, tiny, tmp_path / "run", flags)


def unhealthy(trainer, argv, capsys):
    """Each unhealthy figure's name with its fix, and the last line."""
    with pytest.raises(SystemExit) as stop:
        trainer.main(argv)
    assert stop.value.code == 3
    printed = capsys.readouterr().out
    return dict(
        re.findall(r"(?m)^  (\S.*?)  .*\n +\^ unhealthy: (.*)", printed)
    ), printed.splitlines()[-1]


def passes_its_pilot(trainer, command, capsys):
    python, script, *argv = shlex.split(command)
    trainer.main(argv)
    return (python, script) == (
        "python",
        f"{trainer.__name__}.py",
    ) and "looks healthy" in capsys.readouterr().out


def test_a_healthy_pilot_prints_every_figure_and_stores_nothing(
    tiny, tmp_path, capsys, model_writes
):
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
    assert all(
        figure in printed
        for figure in (*figures, "tokens a second", "peak memory", "hours for 100 steps")
    )
    assert "looks healthy" in printed
    assert "evaluation at" not in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "extra, numbers, figure, flag",
    [
        ("", [0] * 50 + [*range(30)], "constant answer", "--answer-share"),
        ("--work-tokens 9", range(1, 60), "cut off in the rationale", "--work-tokens"),
    ],
    ids=["one answer", "cut off"],
)
def test_where_one_flag_will_do_the_pilot_gives_the_command(
    tiny, tmp_path, capsys, model_writes, extra, numbers, figure, flag
):
    model_writes(solver(0.5))
    found, command = unhealthy(
        train_agon, agon_arguments(tiny, tmp_path, f"--pilot {extra}", numbers), capsys
    )
    assert list(found) == [figure]
    assert flag in found[figure]
    assert flag in command
    assert passes_its_pilot(train_agon, command, capsys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("skill, advice", [(0.0, "easier --data"), (1.0, "harder --data")])
def test_a_user_s_own_data_is_never_exchanged(
    tiny, tmp_path, capsys, model_writes, monkeypatch, skill, advice
):
    model_writes(solver(skill))
    step = Mock(wraps=train_agon.train_step)
    monkeypatch.setattr(train_agon, "train_step", step)
    found, last_line = unhealthy(train_agon, agon_arguments(tiny, tmp_path, "--pilot"), capsys)
    assert list(found) == ["accuracy", "groups with a signal"]
    assert all(advice in fix for fix in [*found.values(), last_line])
    assert not any("--group-size" in fix for fix in found.values())
    assert step.call_count == 1


@pytest.mark.parametrize("is_right, difficulty", [(False, 2), (True, 8)])
def test_our_own_sums_are_made_easier_or_harder(
    tiny, tmp_path, capsys, model_writes, monkeypatch, is_right, difficulty
):
    model_writes(solver(0.5))
    monkeypatch.setattr(
        "verifier.Judge.__call__", lambda self, problems, _: [is_right] * len(problems)
    )
    flags = "--pilot --difficulty 4 --work-tokens 60 --answer-tokens 9"
    _, command = unhealthy(train_agon, arguments(train_agon, tiny, tmp_path / "run", flags), capsys)
    assert f"--difficulty {difficulty}" in command


def test_with_replies_of_qwen3_4b_s_published_lengths_the_default_pilot_is_healthy(
    tiny, tmp_path, capsys, model_writes, monkeypatch
):
    def write(prompt, rng):  # half pass 1,024 tokens and a fifth pass 2,048
        return "so " * int(rng.lognormvariate(math.log(1024), 0.86) / 3) + solver(0.5)(prompt, rng)

    model_writes(lambda prompt, rng: (solver(0.5) if prompt.endswith("{") else write)(prompt, rng))
    monkeypatch.setattr("sparring.loading.spec.ModelSpec.parameters", lambda _: 4e9)
    monkeypatch.setattr("grpo.Learner.update", lambda *_: {"logprob_gap": 0.0, "entropy": 1.0})
    agon_arguments(tiny, tmp_path, "", range(1, 500))
    train_agon.main(f"--model {tiny} --device cpu --data {tmp_path / 'p.json'} --pilot".split())
    printed = capsys.readouterr().out
    assert "looks healthy" in printed
    assert int(re.search(r"in the rationale +(\d+)%", printed)[1]) < 20


def test_marshal_s_pilot_judges_the_health_of_its_games(tiny, tmp_path, capsys):
    argv = arguments(train_marshal, tiny, tmp_path / "run", "--games kuhn --episodes 16 --pilot")
    train_marshal.main(argv)
    assert "looks healthy" in capsys.readouterr().out
    found, _ = unhealthy(
        train_marshal, [*argv, "--think-tokens", "3", "--context-tokens", "450"], capsys
    )
    assert "--think-tokens" in found["cut off in the thought"]
    found, command = unhealthy(train_marshal, [*argv, "--decoding", "free"], capsys)
    assert "--decoding guided" in found["forfeits"]
    assert passes_its_pilot(train_marshal, command, capsys)
    assert "in place of --resume" in refusal(train_marshal, [*argv, "--resume"])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "later, warning",
    [
        (solver(0.5), None),
        (lambda *_: rf"We add them all up and get \boxed{{7}}{END}", "gives the same answer"),
        (lambda _, rng: rf"It is \boxed{{{rng.randrange(99)}}}{END}", "with no work"),
    ],
    ids=["healthy", "one answer", "no work"],
)
def test_a_run_gives_the_figures_once_and_warns_of_a_collapse(
    tiny, tmp_path, capsys, model_writes, later, warning
):
    def write(prompt, rng):
        log = tmp_path / "run/metrics.jsonl"
        return (later if log.read_text().count("\n") > 1 else solver(0.5))(prompt, rng)

    model_writes(write)
    train_agon.main(agon_arguments(tiny, tmp_path, "--steps 6 --problems 3"))
    printed = capsys.readouterr().out
    assert printed.count("groups with a signal") == 1
    assert printed.index("step 1/6") < printed.index("peak memory")
    collapses = re.findall(r"warning: since step 2, nearly every reply (.*)", printed)
    assert len(collapses) == (1 if warning else 0)
    assert all(warning in text for text in collapses)


def test_a_run_that_learns_nothing_says_so_once(tiny, tmp_path, capsys):
    """For the real judge, a random model is never right."""
    train(train_agon, tiny, tmp_path / "flat", "--steps 7")
    printed = capsys.readouterr().out
    assert printed.count("every group is flat") == printed.count("Raise --think-tokens") == 1
    train(train_marshal, tiny, tmp_path / "well", f"{QUICK_KUHN} --episodes 32")
    assert "warning" not in capsys.readouterr().out
    train(
        train_marshal,
        tiny,
        tmp_path / "forfeits",
        f"{QUICK_KUHN} --decoding free --answer-tokens 1",
    )
    assert "--decoding guided" in capsys.readouterr().out


@pytest.mark.parametrize("games", [*GAMES, *FURTHER_GAMES, ",".join(GAMES)])
def test_marshal_s_lab_preset_passes_its_pilot(games, capsys):
    command = f"python train_marshal.py --preset lab --games {games} --pilot"
    assert passes_its_pilot(train_marshal, command, capsys)


@pytest.mark.parametrize("data", ["lab-search", "lab-chain", "lab-digit", "lab-secret"])
def test_agon_s_lab_preset_passes_its_pilot(data, capsys):
    command = f"python train_agon.py --preset lab --data {data} --pilot"
    assert passes_its_pilot(train_agon, command, capsys)


@pytest.mark.hub
@pytest.mark.parametrize("trainer", [train_agon, train_marshal])
def test_the_cpu_preset_passes_its_pilot(trainer, smollm, capsys):
    command = f"python {trainer.__name__}.py --preset cpu --pilot"
    assert passes_its_pilot(trainer, command, capsys)
