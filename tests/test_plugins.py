"""Plug-ins: the examples from training to export, and what a faulty one is told."""

import json
import math
import random
import re
from pathlib import Path

import pytest

import sparring
import train_agon
import train_marshal
from evaluation import export, games, play, reasoning, report
from games import GAMES
from problems import TASKS, Problem
from reply import Turn
from rollout import Episode
from sampler import Sample
from sparring.data.tasks import find_task
from sparring.measures.games import checked_games, opponents_of, returns_of
from sparring.run import plugins
from sparring.run.asking import as_problem
from tests.kit import lines
from tests.positions import random_positions
from tests.trainers import arguments, contents, refusal, train, untimed, write_quiz
from verifier import Judge

pytestmark = pytest.mark.usefixtures("own_tables")


EXAMPLES = Path(__file__).parents[1] / "examples"
COMMON = "--preset cpu --dtype float32 --lora-rank 2 --lr 1e-3 --schedule constant --warmup 0"
MARSHAL = f"{COMMON} --episodes 4 --eval-games 3 --answer-tokens 6"
AGON = (
    f"{COMMON} --problems 2 --group-size 3 --work-tokens 3 "
    "--eval-problems 3 --validation-problems 2"
)


def written(tmp_path, text, name="mine.py"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.parametrize(
    "file, game, needs, typed",
    [
        ("nim", "nim", "json", "take 1"),
        ("share", "share", "json", "I offer 2"),
        ("openspiel_games", "openspiel_kuhn_poker", "pyspiel", "pass"),
        ("textarena_games", "textarena_TicTacToe_v0_for_2", "textarena", "[4]"),
    ],
)
def test_an_example_game_trains_resumes_evaluates_plays_and_exports(
    file, game, needs, typed, tiny, tmp_path, monkeypatch, capsys
):
    pytest.importorskip(needs)
    plugin = f"--plugin {EXAMPLES / file}.py"
    run = tmp_path / "run"
    train_marshal.main(
        f"{MARSHAL} {plugin} --games {game} --model {tiny} --steps 1 --out {run}".split()
    )
    train_marshal.main(f"{plugin} --resume --steps 2 --out {run}".split())
    steps = [line for line in lines(run / "metrics.jsonl") if "logprob_gap" in line]
    assert len(steps) == 2
    assert all(line["logprob_gap"] < 1e-4 for line in steps)
    assert f"{game}/seat{GAMES[game].players - 1}/return" in steps[0]

    games.main(f"{plugin} --model {run} --episodes 3 --json".split())
    assert f"{game}/random/forfeits" in json.loads(capsys.readouterr().out.splitlines()[-1])
    monkeypatch.setattr("builtins.input", lambda _: typed)
    play.main(f"{plugin} --model {run} --seed 0".split())
    assert "Game over" in capsys.readouterr().out
    report.main([str(run), "--out", str(tmp_path / "report.html")])
    export.main([str(run), "--out", str(tmp_path / "merged")])
    assert game in (tmp_path / "report.html").read_text()
    assert (tmp_path / "merged/model.safetensors").exists()


def test_openspiel_s_kuhn_poker_has_the_value_that_ours_has():
    pytest.importorskip("pyspiel")
    plugins.load([EXAMPLES / "openspiel_games.py"])
    rng = random.Random(0)
    scores = []
    for _ in range(3000):
        game = GAMES["openspiel_kuhn_poker"].new(rng)
        while game.moves():
            game = game.after(rng.choice(game.moves()))
        assert type(game)(game.deal, game.history).scores() == game.scores()
        scores.append(game.scores()[0])
    mean_score = sum(scores) / len(scores)
    assert mean_score == pytest.approx(1 / 8, abs=0.08)  # uniform play's, worked on paper


def test_an_invalid_move_in_textarena_is_a_forfeit_and_sample_moves_are_no_opponent():
    pytest.importorskip("textarena")
    plugins.load([EXAMPLES / "textarena_games.py"])
    listed, unlisted = "textarena_TicTacToe_v0_for_2", "textarena_LiarsDice_v0_for_2"
    checked_games(f"{listed},{unlisted}")
    assert list(opponents_of(listed)) == ["random"]
    assert list(opponents_of(unlisted, ["random"])) == ["self"]

    for name, moves in ((listed, ["[4]", "[4]"]), (unlisted, ["[Bid: 1, 2]", "noise"])):
        episode = Episode.new(name, random.Random(0))
        for move in moves:
            assert not episode.over
            episode.take(Turn((), answer=move))
        assert episode.forfeited_by == 1
        assert returns_of("match", [episode]) == {"match/forfeits": 1}


def test_textarena_leaves_python_s_generator_alone():
    pytest.importorskip("textarena")
    plugins.load([EXAMPLES / "textarena_games.py"])
    before = random.getstate()
    game = GAMES["textarena_TicTacToe_v0_for_2"].new(random.Random(0))
    for move in ("[0]", "[3]", "[1]", "[4]", "[2]"):
        assert move in game.moves()
        game = game.after(move)
    assert game.scores() == (1, -1)
    assert not game.moves()
    assert random.getstate() == before


def test_three_seats_each_get_their_reward_and_their_own_baseline():
    plugins.load([EXAMPLES / "share.py"])
    episodes = [Episode.new("share", random.Random(0)) for _ in range(3)]
    plays = (["4, no less", "refuse", "accept"], ["1", "accept", "accept"], ["lots"])
    for episode, answers in zip(episodes, plays, strict=True):
        for answer in answers:
            episode.take(Turn((), samples=[Sample(1, 1, 0.0)], answer=answer))
    turns = train_marshal.assign_credit(episodes, train_marshal.MarshalFlags(baseline="seat"))
    assert [(t.seat, t.reward, t.advantage) for t in turns] == [
        *[(0, 2, 2), (1, 4, 1.5), (2, 4, 1.5)],
        *[(0, 8, 8), (1, 1, -1.5), (2, 1, -1.5)],
        (0, -10, -10),
    ]


SOLITAIRE = """
from games import GAMES, Game
class Solo(Game):
    rules, players = "Say b.", 1
    def moves(self): return () if self.history else ("a", "b")
    def view(self): return "Go"
    def scores(self): return (float("b" in self.history),)
GAMES["solo"] = Solo
"""


def test_a_game_for_one_is_learned(tiny, tmp_path):
    flags = {
        "preset": "cpu",
        "games": "solo",
        "steps": 12,
        "lr": 1e-2,
        "eval_games": 50,
        "lora_rank": 2,
    }
    run = sparring.train(
        "marshal", plugin=written(tmp_path, SOLITAIRE), model=tiny, out=tmp_path / "run", **flags
    )
    assert run.metrics[0]["eval/solo/self/return"] < 0.85
    assert run.metrics[-1]["eval/solo/self/return"] > 0.85


def test_opening_a_run_never_runs_its_plugin(tiny, tmp_path, capsys):
    mark = tmp_path / "ran"
    run = tmp_path / "run"
    plugin = written(tmp_path, f"{SOLITAIRE}open({str(mark)!r}, 'w').close()", "my game.py")
    train_marshal.main(
        [
            *f"{MARSHAL} --games solo --model {tiny} --steps 1 --out {run}".split(),
            "--plugin",
            str(plugin),
        ]
    )
    [record] = sparring.load_run(run).config["plugins"]
    assert record["path"] == str(plugin)
    assert len(record["sha256"]) == 64

    mark.unlink()
    plugins.LOADED.clear()
    GAMES.pop("solo")
    before = contents(run)
    for command, argv in (
        (train_marshal, f"--resume --out {run}"),
        (games, f"--model {run}"),
        (play, f"--model {run}"),
    ):
        assert refusal(command, argv.split()).endswith(f"--plugin '{plugin}'")
    report.main([str(run), "--out", str(tmp_path / "report.html")])
    assert not mark.exists()
    assert contents(run) == before

    plugin.write_text(SOLITAIRE)
    train_marshal.main([*f"--resume --steps 2 --out {run}".split(), "--plugin", str(plugin)])
    assert "my game.py has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('() if self.history else ("a", "b")', '("a",)', "does not end"),
        ('("a", "b")', '("a", "a")', "a move twice"),
        ('("a", "b")', '("a", "b\\nc")', "cannot be read"),
        ('("a", "b")', "(1, 2)", "a tuple of str"),
        ('"Say b.", 1', '"Say b.", 3', "each of the 3 seats"),
        ('float("b" in self.history)', 'float("nan")', "a finite number"),
        ('return "Go"', "return 1 / 0", "ZeroDivisionError: division by zero, in .*line 6"),
        ('    def view(self): return "Go"\n', "", "abstract"),
        ("GAMES[", "    opponents = {'sly': lambda game, rng: 'c'}\nGAMES[", "sly plays 'c'"),
        ("= Solo", "= Solo()", "a subclass of games.Game"),
        ('GAMES["solo"] = Solo', "", "adds nothing"),
        ("from games", "import no_such_thing\nfrom games", "line 2: ModuleNotFoundError"),
        ("class Solo(Game):", "class Solo(Game)", "SyntaxError"),
    ],
)
def test_a_faulty_plugin_is_told_what_is_wrong_before_any_model_loads(old, new, message, tmp_path):
    plugin = written(tmp_path, SOLITAIRE.replace(old, new))
    with pytest.raises(sparring.UserError, match=message):
        sparring.train(
            "marshal",
            plugin=plugin,
            games="solo",
            model="nowhere",
            device="cpu",
            out=tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_a_plugin_s_estimator_and_method_are_choices_of_the_flags(tiny, tmp_path):
    plugin = written(
        tmp_path,
        "from advantage import ESTIMATORS\nfrom rival import METHODS, Method\n"
        "ESTIMATORS['seven'] = lambda rewards, keys: [[7.0] * len(row) for row in rewards]\n"
        "METHODS['lone'] = Method(adapters=('me',))",
    )
    start = f"--plugin {plugin} --model {tiny} --steps 1 --out {tmp_path}"
    train_marshal.main(f"{MARSHAL} --advantage seven {start}/games".split())
    train_agon.main(f"{AGON} --method lone {start}/duels".split())
    assert lines(tmp_path / "games/transcripts.jsonl")[0]["turns"][0]["advantage"] == 7
    plugins.LOADED.clear()
    plugins.METHODS.pop("lone")
    assert sparring.load_run(tmp_path / "duels").adapters == ("me",)


@pytest.mark.parametrize(
    "answer, score",
    [
        ("(2+3)*4", 1),
        (r"4 \times (3+2) = 20", 1),
        ("2*3+4", 0.3),
        ("4*4+4", 0),
        ("20", 0),
        ("2**3", 0),
        ("exit()", 0),
    ],
)
def test_countdown_s_grader_gives_each_answer_its_score(answer, score):
    plugins.load([EXAMPLES / "countdown.py"])
    problem = Problem("Make 20 from 2 3 4 9", "")
    assert TASKS["countdown"].grade(problem, answer) == pytest.approx(score)


@pytest.mark.parametrize(("kind", "count"), [("mixed", 2400), ("running", 3000)])
def test_an_example_s_sums_are_right_and_none_is_another_in_a_new_order(kind, count):
    plugins.load([EXAMPLES / f"{kind}_sums.py"])
    problems = TASKS[f"{kind}-sums"].problems()
    terms = [sorted(map(int, re.findall(r"\d+", problem.question))) for problem in problems]
    assert [problem.answer for problem in problems] == [str(sum(row)) for row in terms]
    assert len(set(map(tuple, terms))) == count


def test_the_lab_sees_openspiel_s_board_as_one_sign_for_each_cell():
    pytest.importorskip("pyspiel")
    plugins.load([EXAMPLES / "openspiel_games.py"])
    positions = list(random_positions(GAMES["openspiel_tic_tac_toe"], random.Random(0), 50))
    pairs = {(game.view(), game.facts()) for game in positions}
    assert len(dict(pairs)) == len(pairs)
    assert len({facts for _, facts in pairs if len(set(facts)) == 9}) == len(pairs)


def test_countdown_trains_resumes_evaluates_answers_and_exports(tiny, tmp_path, capsys):
    plugin = f"--plugin {EXAMPLES / 'countdown.py'}"
    run = tmp_path / "run"
    train_agon.main(
        f"{AGON} {plugin} --data countdown --model {tiny} --steps 1 --out {run}".split()
    )
    train_agon.main(f"{plugin} --resume --steps 2 --out {run}".split())
    reasoning.main(
        f"{plugin} --model {run} --data countdown --out {tmp_path / 'test'} --json".split()
    )
    assert "cascade/countdown/score" in json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(lines(tmp_path / "test/transcripts.jsonl")) == 3
    stored = sparring.load_run(run)
    assert "\\boxed{" in stored.ask("Make 20 from 2 3 4 9")
    assert "at most once" in as_problem("?", stored).instruction
    export.main([str(run), "--adapter", "b", "--out", str(tmp_path / "merged")])


HALVES = """
from problems import TASKS, Problem, Task
def grade(problem, answer):
    {}
TASKS["mine"] = Task(
    lambda: [Problem(f"Q{{n}}", "gold") for n in range(9)],
    grade,
    "Be terse.",
    withhold=lambda *_: "sealed",
)
"""


@pytest.fixture
def answering(monkeypatch):
    """A random model seldom closes its box."""
    monkeypatch.setattr("reply.ChatRequest.answer_in", lambda self, text: "something")


def test_partial_credit_the_request_and_the_withholding_reach_every_reply(
    tiny, tmp_path, answering
):
    plugin = written(tmp_path, HALVES.format("return 0.25"))
    flags = f"{AGON} --plugin {plugin} --data mine --steps 1"
    train_agon.main(f"{flags} --model {tiny} --out {tmp_path}/run".split())
    step = lines(tmp_path / "run/metrics.jsonl")[1]
    duel = lines(tmp_path / "run/transcripts.jsonl")[0]
    assert step["score"] == 0.25
    assert step["pass@1"] == 0
    assert duel["shown"] == "sealed"
    assert duel["draft"]["reward"] == 1
    assert duel["challenge"]["reward"] == 1  # it did no better than its draft, so it has no bonus
    reasoning.main(
        f"--plugin {plugin} --model {tmp_path}/run --data mine --out {tmp_path}/test".split()
    )
    assert {record["score"] for record in lines(tmp_path / "test/transcripts.jsonl")} == {0.25}


@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "2", "None"])
def test_a_failing_grader_names_the_problem_and_costs_no_training(
    fault, tiny, tmp_path, answering, capsys
):
    start = f"{AGON} --data mine --model {tiny} --steps 1 --out {tmp_path}/run --plugin".split()
    always = written(tmp_path, HALVES.format(f"return {fault}"), "always.py")
    assert "'Q0'" in refusal(train_agon, [*start, str(always)])
    assert not (tmp_path / "run").exists()
    later = written(tmp_path, HALVES.format(f"return 1 if answer == 'gold' else {fault}"))
    train_agon.main([*start, str(later)])
    metrics = untimed(lines(tmp_path / "run/metrics.jsonl"))
    assert "on the answer 'something' to 'Q" in capsys.readouterr().err
    assert metrics[-1]["step"] == 1
    assert all(math.isfinite(x) for line in metrics for x in line.values())


def test_a_grader_may_ask_for_the_whole_reply():
    problem = Problem("Q", "7")
    heard = []

    def grade(problem, answer, reply):
        heard.append(reply)
        return 1

    judge = Judge([], grade=grade)
    judge.of_turns(
        [problem] * 2,
        [
            Turn((), thought="secret", rationale=text, answer="7")
            for text in ("3 + 4", r"So \boxed{7}")
        ],
    )
    assert heard == ["3 + 4\nThe result is \\boxed{7}", r"So \boxed{7}"]


GAME = """
from games import GAMES, Game
class Mine(Game):
    rules = "Go."
    opponents = {{"own": lambda game, rng: "A"}}
    def moves(self): return ("A", "B") if len(self.history) < 2 else ()
    def view(self): return "x"
    def scores(self): return (0, 0)
    {}
GAMES["mine"] = Mine
"""


@pytest.mark.parametrize(
    "trainer, flags, source, message",
    [
        (
            train_marshal,
            "--games mine --view facts",
            GAME.format("def facts(self): return 1 / 0"),
            "line 9: ZeroDivisionError",
        ),
        (
            train_marshal,
            "--games mine --view facts",
            GAME.format("def facts(self): pass"),
            "line 9: facts gave None",
        ),
        (
            train_marshal,
            "--games mine",
            GAME.format(
                "free_text = True; moves = lambda self: () if 'A' in self.history else ('A',)"
            ),
            "does not end",
        ),
        (
            train_marshal,
            "--advantage mine",
            "from advantage import *\nESTIMATORS['mine'] = lambda r, k: r[99]",
            "line 2: IndexError",
        ),
        (
            train_marshal,
            "--advantage mine",
            "from advantage import *\nESTIMATORS['mine'] = lambda r, k: [0]",
            "line 2: <lambda> gave",
        ),
        (
            train_agon,
            "--method mine",
            "from rival import *\nMETHODS['mine'] = Method(withhold=lambda d, p: None)",
            "line 2: <lambda> gave None",
        ),
        (
            train_agon,
            "--method mine",
            "from rival import *\nMETHODS['mine'] = Method(withhold=lambda d, p: d.no)",
            "line 2: AttributeError",
        ),
    ],
    ids=range(7),
)
def test_a_plugin_s_fault_is_told_by_its_own_file_and_line(
    tiny, tmp_path, own_tables, trainer, flags, source, message
):
    (tmp_path / "mine.py").write_text(source)
    error = refusal(
        trainer,
        arguments(trainer, tiny, tmp_path / "run", f"--plugin {tmp_path / 'mine.py'} {flags}"),
    )
    assert message in error


def test_the_lab_plays_a_plugin_s_own_opponents(tiny, tmp_path, own_tables):
    (tmp_path / "mine.py").write_text(GAME.format(""))
    [line] = train(
        train_marshal,
        tiny,
        tmp_path / "run",
        f"--preset lab --plugin {tmp_path / 'mine.py'} --games mine --steps 0",
    )
    assert "eval/mine/own/return" in line
    assert "eval/mine/random/return" in line


MARKING_METHOD = """
from rival import METHODS, Method

def withhold(draft, problem):
    open({marker!r}, "w").close()
    return "nothing"

METHODS["mine"] = Method(withhold=withhold)
"""


def test_a_plugin_s_method_is_evaluated_as_it_trained(tiny, tmp_path, own_tables):
    marker = tmp_path / "called"
    quiz = write_quiz(tmp_path / "quiz.jsonl")
    (tmp_path / "mine.py").write_text(MARKING_METHOD.format(marker=str(marker)))
    plugin = f"--plugin {tmp_path / 'mine.py'} --data {quiz}"
    train(train_agon, tiny, tmp_path / "run", f"{plugin} --method mine --steps 0")
    marker.unlink()
    reasoning.main(f"{plugin} --model {tmp_path / 'run'} --out {tmp_path / 'out'}".split())
    assert marker.exists()


def test_reasoning_gym_s_tasks_have_their_own_scorers_and_levels(tiny, tmp_path):
    gym = pytest.importorskip("reasoning_gym")
    plugins.load([EXAMPLES / "gym_tasks.py"])
    easy, hard = (find_task("gym-chain_sum", level).all_problems for level in (1, 4))
    assert len(str(easy)) / len(easy) < len(str(hard)) / len(hard) - 10
    answers = [hard[0].answer, f"{hard[0].answer}.0", "none"]
    scorer = gym.get_score_answer_fn("chain_sum")
    expected = [scorer(answer, {"answer": hard[0].answer}) for answer in answers]
    assert Judge(hard, grade=TASKS["gym-chain_sum"].grade)([hard[0]] * 3, answers) == expected
    assert expected[0] > expected[2]
    assert len(TASKS) > 80
    assert not {"gym-countdown", "gym-n_queens"} & set(TASKS)  # they would run the answer
    flags = f"--plugin {EXAMPLES}/gym_tasks.py --data gym-chain_sum --steps 1"
    assert "eval/score" in train(train_agon, tiny, tmp_path / "run", flags)[-1]
