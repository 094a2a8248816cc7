"""A question that was trained on is never scored as a test, wherever the weights go."""

import json
import shutil
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import pytest

import train_agon
import train_marshal
from evaluation import export, reasoning
from problems import Problem, Prompt
from sparring.data.instructions import bare_twins
from sparring.run import data
from sparring.run.seen import unseen, with_twins
from tests.kit import chat_of, edit_config, lines, trained_turns
from tests.trainers import (
    STORED_RUNS,
    arguments,
    contents,
    problems_file,
    refusal,
    resume,
    train,
    write_quiz,
)


def scored(model, quiz, out):
    budgets = "--think-tokens 0 --work-tokens 1 --answer-tokens 1"
    reasoning.main(f"--model {model} --data {quiz} --out {out} {budgets}".split())
    return {line["question"] for line in lines(out / "transcripts.jsonl")}


def test_the_record_goes_wherever_the_weights_do(tiny, tmp_path):
    quiz = write_quiz(tmp_path / "quiz.jsonl")
    run = tmp_path / "run"
    train(train_agon, tiny, run, f"--data {quiz} --method grpo --steps 1 --snapshot-every 1")
    export.main([str(run), "--out", str(tmp_path / "merged")])
    export.main([str(run), "--out", str(tmp_path / "lora"), "--lora"])
    shutil.copytree(run / "adapters/policy", tmp_path / "copied")
    shutil.copytree(run / "snapshots/1", tmp_path / "snapshot")
    train(train_marshal, tmp_path / "merged", tmp_path / "games", "--games kuhn --steps 0")
    train(
        train_marshal,
        tiny,
        tmp_path / "onward",
        f"--games kuhn --steps 0 --init-from {tmp_path / 'copied'}",
    )
    test = scored(run, quiz, tmp_path / "scores")
    assert len(test) == 3
    for name in ("merged", "lora", "copied", "snapshot", "games", "onward"):
        assert scored(tmp_path / name, quiz, tmp_path / f"scores-{name}") == test, name
    again = train(
        train_agon,
        tmp_path / "merged",
        tmp_path / "again",
        f"--data {quiz} --steps 0 --eval-problems 9",
    )
    assert again[0]["eval/pass@1_high"] == pytest.approx(0.56, abs=0.01)  # as for 0 of 3


def test_a_stored_run_whose_cut_has_moved_goes_by_its_record(tiny, tmp_path, monkeypatch):
    quiz = write_quiz(tmp_path / "quiz.jsonl", 40)
    run = tmp_path / "run"
    quiz.write_text(
        quiz.read_text() + quiz.read_text().replace("\\u2019", "'")
    )  # twins, once taken for others
    with monkeypatch.context() as patch:
        exact = property(
            lambda p: blake2b(
                "".join(p.question.casefold().split()).encode(), digest_size=8
            ).hexdigest()
        )
        patch.setattr(Problem, "digest", exact)
        train(train_agon, tiny, run, f"--data {quiz} --steps 1 --eval-problems 25")
    edit_config(run, drop=["problems"])  # as that release stored it
    splits = []

    def note_split(*arguments):
        loaded = data.load_data(*arguments)
        splits.append(loaded.split)
        return loaded

    monkeypatch.setattr(train_agon, "load_data", note_split)
    record = set((run / "seen_questions.txt").read_text().split())
    for steps in "23":
        resume(train_agon, run, "--steps", steps)
    first, second = splits
    trained_on = {
        p.answer for p in first.training + first.validation + first.test if exact.fget(p) in record
    }
    assert first == second
    assert first.test
    assert not {p.answer for p in first.test} & trained_on
    assert {p.answer for p in first.training} <= trained_on


def test_a_run_with_no_record_is_not_resumed_on_another_cut(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_RUNS, tmp_path / "copy"))
    monkeypatch.setattr("problems.ARITHMETIC_SIZE", 2999)
    assert "--init-from agon" in refusal(train_agon, ["--resume", "--out", "agon", "--steps", "3"])
    assert not Path("agon/seen_questions.txt").exists()


WRAPPERS = {
    "plain": "{}",
    "before and after": (
        "Solve this problem step by step. End on a line of the form Answer: 1.\n\n"
        "{}\n\nRemember that."
    ),
    "after": "{} Think first, and put the result after ####.",
    "labels": "Question: {}\nAnswer:",
}


def write_wrapped(path, wrapper, numbers):
    rows = [
        {"question": WRAPPERS[wrapper].format(f"What is {n} times 13?"), "answer": 13 * n}
        for n in numbers
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("tested", WRAPPERS)
@pytest.mark.parametrize("trained", WRAPPERS)
def test_an_instruction_round_every_question_does_not_hide_that_it_was_seen(
    tiny, tmp_path, trained, tested
):
    flags = train_agon.AgonFlags(
        model=str(tiny),
        data=write_wrapped(tmp_path / "train.jsonl", trained, range(20)),
        test_data=write_wrapped(tmp_path / "test.jsonl", tested, range(15, 23)),
        validation_problems=2,
    )
    split = data.load_data(flags, data.past_of(flags)).split
    assert sorted(problem.answer for problem in split.test) == ["260", "273", "286"]


def test_a_stored_record_of_wrapped_questions_names_the_bare_ones_too(tiny, tmp_path, monkeypatch):
    wrapped = write_wrapped(tmp_path / "train.jsonl", "after", range(20))
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("sparring.run.seen.bare_twins", lambda _: [])
        train(train_agon, tiny, run, f"--data {wrapped} --steps 0")
    assert len((run / "seen_questions.txt").read_text().split()) == 17
    plain = write_wrapped(tmp_path / "plain.jsonl", "plain", range(20))
    assert len(scored(run, plain, tmp_path / "scores")) == 3


def test_a_run_shows_its_first_problem_as_the_model_will_see_it(tiny, tmp_path, capsys):
    (tmp_path / "p.json").write_text(
        json.dumps([{"question": f"Is {n}\x1b odd?", "answer": "Yes"} for n in (1, 3, 5)])
    )
    flags = train_agon.AgonFlags(
        model=str(tiny), data=str(tmp_path / "p.json"), validation_problems=1, eval_problems=1
    )
    split = data.load_data(flags, data.past_of(flags)).split
    first = split.training[0]
    shown = [
        f"  system {first.instruction}",
        f"  user   {first.question[:4]}\\x1b odd?",
        "  gold   Yes",
    ]
    assert capsys.readouterr().out.splitlines()[-3:] == shown


def test_a_shared_sentence_that_decides_the_answer_is_no_instruction():
    stories = [(f"{first} is tallest. Who is?", first) for first in ("Ana", "Bo")]
    assert bare_twins([Problem(question, answer) for question, answer in stories * 60]) == []
    sums = [Problem(f"Take {n} and 7. Find the sum.", str(n + 7)) for n in range(9)]
    assert bare_twins(sums) == []
    products = [Problem(f"Take {n} and 7. Find the product.", str(n * 7)) for n in range(9)]
    assert scored_after(sums, products) == products


@pytest.mark.parametrize(
    "commands",
    [
        ("Give the sum of the odd numbers only.", "Give the sum of the even numbers only."),
        ("Give the result, modulo 7.", "Give the result, modulo 11."),
        ("Give the solution (a, b).", "Give the solution (a, c)."),
        ("Give the solution (A, B).", "Give the solution (A, C)."),
        ("Write the number, in binary.", "Write the number, in hexadecimal."),
        ("Give the number of the correct claims.", "Give the letter of the correct claim."),
    ],
)
def test_a_question_that_begins_or_ends_as_a_format_does_is_still_the_question(commands):
    trained, tested = ([Problem(f"Take 1 to {n}. {x}", "0") for n in range(9)] for x in commands)
    assert scored_after(trained, tested) == tested


@pytest.mark.parametrize(
    "command",
    [
        "Please give only the number.",
        "(Give only the final value.)",
        "Give an integer only!",
        "Give only the letter, nothing else.",
        "Give only the number, without units.",
        "Give only the number, with no explanation.",
        "Give the letter of the correct answer only.",
        "Give only the letter (A, B, C or D).",
        "Give only the letter (a, b, c or d).",
        "Give only the letter (a, b, c, d).",
        "Give the correct solution (A, B, C or D).",
        "Write a Python program, reading from stdin.",
        "Give the letter of the correct option.",
        "Write a program in Python.",
        "Write a complete C++ program.",
    ],
)
def test_a_format_is_known_in_its_common_wordings(command):
    bare = [Problem(f"{n} * 13", str(13 * n)) for n in range(20)]
    wrapped = [replace(problem, question=f"{problem.question}\n{command}") for problem in bare]
    assert scored_after(wrapped[:10], bare) == bare[10:]


def test_two_formats_that_give_a_question_two_answers_do_not_hide_it():
    bare = [Problem(f"{n} cm + 13 cm", f"{n + 13} cm") for n in range(70)]
    commands = {"Give only the value.": " cm", "Give only the value, without units.": ""}
    trained = [
        Problem(f"{bare[n].question}\n{command}", f"{n + 13}{unit}")
        for n in range(60)
        for command, unit in commands.items()
    ]
    assert scored_after(trained, bare) == bare[60:]


def times_13(n):
    return {"question": f"What is {n} times 13?", "answer": str(13 * n)}


def with_options(row, command=""):
    return {"question": row["question"] + command, "choices": [row["answer"], "no"], "answer": "A"}


def test_a_file_that_asks_with_and_without_options_has_a_clean_test_and_resumes(tiny, tmp_path):
    rows = [times_13(n) for n in range(20)]
    (tmp_path / "p.json").write_text(json.dumps(rows + [with_options(row) for row in rows]))
    run = tmp_path / "run"
    train(train_agon, tiny, run, f"--data {tmp_path / 'p.json'} --eval-problems 16 --steps 1")
    resume(train_agon, run, "--steps", "2")
    first, last = ({x["id"] for x in lines(run / f"outcomes/{step}.jsonl")} for step in (0, 2))
    assert first == last
    assert 0 < len(first) < 16


def test_one_stem_with_other_options_is_another_question():
    asked = [Problem("Which is prime?\nA) 4\nB) x", "B", choices=("4", x)) for x in "357"]
    assert scored_after(asked[:1], asked) == asked[1:]


def test_a_test_that_a_correction_has_shrunk_is_not_set_beside_the_start(
    tiny, tmp_path, monkeypatch, capsys
):
    trained = write_wrapped(tmp_path / "train.jsonl", "after", range(20))
    tested = write_wrapped(tmp_path / "test.jsonl", "plain", range(15, 23))
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("sparring.run.history.code_now", lambda _: "an earlier release")
        patch.setattr("sparring.run.seen.bare_twins", lambda _: [])
        flags = f"--data {trained} --test-data {tested} --eval-problems 8 --steps 1"
        train(train_agon, tiny, run, flags)
    assert "has no figure" not in capsys.readouterr().out
    resume(train_agon, run, "--steps", "2")
    assert [len(lines(run / f"outcomes/{step}.jsonl")) for step in (0, 2)] == [8, 3]
    assert "has no figure" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["", " Give only the letter."])
def test_a_question_that_was_seen_with_options_is_left_out_from_the_start(tiny, tmp_path, command):
    rows = [times_13(n) for n in range(20)]
    (tmp_path / "train.json").write_text(json.dumps([with_options(x, command) for x in rows[:15]]))
    (tmp_path / "test.json").write_text(json.dumps(rows))
    files = f"--data {tmp_path / 'train.json'} --test-data {tmp_path / 'test.json'}"
    run = tmp_path / "run"
    train(train_agon, tiny, run, f"{files} --eval-problems 20 --steps 1")
    resume(train_agon, run, "--steps", "2")
    assert [len(lines(run / f"outcomes/{step}.jsonl")) for step in (0, 2)] == [5, 5]


def scored_after(training, test):
    record = with_twins({problem.digest for problem in training}, training)
    return unseen(test, record, "the test")


KINDS = {
    "a shared question": lambda n: Problem(f"Tom has {n} pears and gets 3. How many?", str(n + 3)),
    "a shared command": lambda n: Problem(f"Take {n} and 7. Find the sum.", str(n + 7)),
    "options": lambda n: Problem(f"{n} comes before:", "A", choices=(str(n + 1), "none")),
    "a prompt": lambda n: Prompt(f"A rhyme about {n} cats.", ""),
    "code": lambda n: Problem(f"The output is x + {n}.", "", tests=(("0", str(n)),)),
}


@pytest.mark.parametrize("wrapper", ["{} Give only the result.", "Give only the result. {}"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_command_that_could_be_the_question_does_not_hide_that_it_was_seen(kind, wrapper):
    bare = [KINDS[kind](n) for n in range(20)]
    wrapped = [replace(problem, question=wrapper.format(problem.question)) for problem in bare]
    assert scored_after(wrapped[:10], bare) == bare[10:]
    assert scored_after(bare[:10], wrapped) == wrapped[10:]


def test_a_question_in_two_instructions_is_left_out_from_the_start(tiny, tmp_path):
    rows = [
        {"question": f"What is {n} times 13? {instruction}", "answer": 13 * n}
        for n in range(120)
        for instruction in (["Be brief.", "Be careful.", "Be quick."] if n < 60 else ["Be quick."])
    ]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    flags = train_agon.AgonFlags(
        model=str(tiny), data=str(tmp_path / "p.json"), validation_problems=2, eval_problems=30
    )
    first = data.split_data(flags, data.Past(set()))
    trained_on = {problem.answer for problem in first.split.training}
    assert first.split.test
    assert not {problem.answer for problem in first.split.test} & trained_on
    resumed = data.split_data(flags, data.Past(first.seen, "run"))
    assert resumed.split == first.split


def test_a_stored_run_goes_on_when_today_s_reader_keeps_a_row_more(tiny, tmp_path, monkeypatch):
    quiz = write_quiz(tmp_path / "quiz.jsonl")
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("sparring.run.history.code_now", lambda _: "an earlier release")
        patch.setattr(
            "sparring.reading.ungradable.fault_of",
            lambda problem: "are odd" if problem.answer == "7" else "",
        )
        train(train_agon, tiny, run, f"--data {quiz} --steps 1")
    record = (run / "seen_questions.txt").read_text()
    resume(train_agon, run, "--steps", "2")
    assert (run / "seen_questions.txt").read_text() == record
    assert not {outcome["id"] for outcome in lines(run / "outcomes/2.jsonl")} & set(record.split())


def golds_scored(tmp_path, *argv):
    out = tmp_path / f"test{len(list(tmp_path.glob('test*')))}"
    reasoning.main([*map(str, argv), "--out", str(out)])
    return {record["gold"] for record in lines(out / "transcripts.jsonl")}


@pytest.mark.parametrize("has_record", [True, False], ids=["today's run", "a first release's run"])
@pytest.mark.usefixtures("lenient_judge")
def test_training_problems_are_never_scored_as_a_test(has_record, tiny, tmp_path, capsys):
    data = problems_file(tmp_path / "p.csv", range(12))
    run = tmp_path / "run"
    train(train_agon, tiny, run, f"--data {data} --steps 1")
    if not has_record:
        (run / "seen_questions.txt").unlink()
    own = golds_scored(tmp_path, "--model", run, "--data", data)
    copy = tmp_path / "copy.csv"
    copy.write_text(data.read_text().upper() + "Something new?,99\n")
    assert len(own) == 3
    assert golds_scored(tmp_path, "--model", run, "--data", copy) == own | {"99"}
    assert "9 of 13 were seen in training" in capsys.readouterr().out
    problems_file(data, range(13, -1, -1))
    if has_record:
        assert golds_scored(tmp_path, "--model", run, "--data", data) == own | {"12", "13"}
    else:
        error = refusal(reasoning, ["--model", str(run), "--data", str(data)])
        assert "was seen in training" in error


@pytest.mark.usefixtures("lenient_judge")
def test_separate_test_data_loses_its_seen_questions_and_a_system_prompt_is_used(
    tiny, tmp_path, monkeypatch, capsys
):
    turns = trained_turns(monkeypatch)
    data = problems_file(tmp_path / "a.csv", range(8))
    test = problems_file(tmp_path / "b.csv", range(6, 10))
    train(
        train_agon,
        tiny,
        tmp_path / "run",
        f"--data {data} --test-data {test} --system-prompt Hurry! --steps 1",
    )
    said = capsys.readouterr().out
    assert "2 of 4 were seen" in said
    assert "6 problems to train on, 2 to validate, 2 to test" in said
    assert turns
    assert all("Hurry! Put the final" in chat_of(tiny).decode(turn.prompt) for turn in turns)
    assert golds_scored(tmp_path, "--model", tmp_path / "run", "--data", test) == {"8", "9"}

    before = contents(tmp_path / "run")
    problems_file(test, range(5))
    assert "--test-data" in refusal(train_agon, f"--resume --steps 2 --out {tmp_path}/run".split())
    argv = arguments(train_agon, tiny, tmp_path / "none", f"--data {data} --test-data {test}")
    assert "every problem" in refusal(train_agon, argv)
    assert contents(tmp_path / "run") == before
