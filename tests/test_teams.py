"""Each protocol with scripted speakers, and the commands that are built on them."""

import json
import re

import pytest

import train_agon
from evaluation import failures, faults, reasoning
from evaluation.conversation import Conversation, converse
from evaluation.store import Store
from problems import Problem, arithmetic, hold_out
from reply import Turn
from sparring.run.stored import specs_of
from tests.kit import calls_to, lines, scripted
from tests.trainers import refusal, train

END = "<|im_end|>"
PROBLEM = Problem("What is 3 + 4?", "7")


def speaker(tiny, *texts, **options):
    policy = scripted(tiny, *(text + END for text in texts), work=60, **options)
    policy.sampler.max_model_len = 4000
    return policy


def talk(tiny, team, *texts, problem=PROBLEM, **options):
    """The answer, and each speech's role with the marks (M1, M2, ...) that its speaker read."""
    policy = speaker(tiny, *texts, **options)
    conversation = Conversation(team, problem, "0")
    list(converse([conversation], [policy], 1))
    assert not policy.sampler.texts
    prompts = [policy.chat.decode(request.ids) for request in policy.sampler.requests]
    assert all(problem.question in prompt for prompt in prompts)
    read = [
        " ".join(re.findall(r"M\d", prompt))
        for prompt in prompts
        if prompt.endswith("</think>\n\n")
    ]
    return conversation.answer, [
        f"{m['role']}: {marks}".strip()
        for m, marks in zip(conversation.messages, read, strict=True)
    ]


def says(mark, answer=None):
    return f"M{mark}" + (rf" \boxed{{{answer}}}" if answer else "")


def test_who_reads_what_in_single_cascade_and_mixture(tiny):
    assert talk(tiny, "single", says(1, 7)) == ("7", ["solver:"])
    assert talk(tiny, "cascade", says(1, 8), says(2, 7)) == ("7", ["drafter:", "challenger: M1"])
    roles = ["proposer 1:", "proposer 2:", "aggregator: M1 M2"]
    assert talk(tiny, "moa", says(1, 8), says(2, 9), says(3, 7)) == ("7", roles)


@pytest.mark.parametrize(
    "team, heard", [("cascade", False), ("moa", True), ("debate", True), ("autogen", True)]
)
def test_thoughts_stay_private_and_a_forced_answer_is_heard_except_in_the_cascade(
    tiny, team, heard
):
    policy = scripted(
        tiny,
        "secret</think>",
        "hm" + END,
        "88}",
        *["x</think>", says(1, 7) + " TERMINATE" + END] * 2,
        think=20,
        work=60,
    )
    policy.sampler.max_model_len = 4000
    list(converse([Conversation(team, PROBLEM, "0")], [policy], 1))
    later = "".join(policy.chat.decode(request.ids) for request in policy.sampler.requests[3:])
    assert "secret" not in later
    assert "hm" in later
    assert (r"\boxed{88}" in later) == heard


FIRST_ROUND = ["affirmative:", "negative: M1", "moderator: M1 M2"]
SECOND_ROUND = ["affirmative: M1 M2", "negative: M1 M2 M3", "moderator: M1 M2 M3 M4"]


def test_a_debate_stops_when_the_moderator_answers(tiny):
    assert talk(tiny, "debate", says(1, 8), says(2, 9), says(0, 7)) == ("7", FIRST_ROUND)
    script = [says(1, 8), says(2, 9), says(0), says(3, 8), says(4, 9), says(0, 5)]
    assert talk(tiny, "debate", *script) == ("5", FIRST_ROUND + SECOND_ROUND)


def test_a_moderator_that_rambles_leaves_it_to_a_judge_who_reads_round_one(tiny):
    rambles = ["{'answer': __import__('os')" * 9, r"\boxed{1} or \boxed{2}", r"\boxed{" + "{" * 99]
    script = [
        text
        for n, ramble in zip((1, 3, 5), rambles, strict=True)
        for text in (says(n, 8), says(n + 1, 9), ramble)
    ]
    answer, read = talk(tiny, "debate", *script, says(7, 7))
    assert answer == "7"
    assert read[:6] == FIRST_ROUND + SECOND_ROUND
    assert read[8:] == ["moderator: M1 M2 M3 M4 M5 M6", "judge: M1 M2"]


def test_autogen_ends_by_either_speaker_or_by_its_limit(tiny):
    assert talk(tiny, "autogen", says(1, 7) + " TERMINATE") == ("7", ["assistant:"])
    assert talk(tiny, "autogen", says(1, 7), says(2, 9) + " TERMINATE") == (
        "7",
        ["assistant:", "user proxy: M1"],
    )
    answer, read = talk(tiny, "autogen", says(1, 8), says(2), says(3, 9), says(4), says(5, 7))
    assert answer == "7"
    assert read[2:] == ["assistant: M1 M2", "user proxy: M1 M2 M3", "assistant: M1 M2 M3 M4"]
    assert talk(tiny, "autogen", says(1, 7), says(2), "TERMINATE", guided=False)[0] is None


def test_a_moderator_may_name_an_option(tiny):
    policy = scripted(tiny, "a" + END, " A", "b" + END, " B", "Answer: B" + END, work=20)
    policy.sampler.max_model_len = 4000
    conversation = Conversation("debate", Problem("Which?", "B", ("x", "y")), "0")
    list(converse([conversation], [policy], 1))
    assert [m["text"] for m in conversation.messages] == [
        "a\nAnswer: A",
        "b\nAnswer: B",
        "Answer: B",
    ]
    assert conversation.answer == "B"


def test_a_pair_takes_its_own_seats_and_problems_advance_together(tiny, monkeypatch):
    a = speaker(tiny, *[says(1, 1)] * 5)
    b = speaker(tiny, *[says(2, 2)] * 5)
    calls = calls_to(monkeypatch, type(a.sampler), "run")
    problems = [PROBLEM] * 2 + [Problem("x" * 4000, "1")] + [PROBLEM] * 3
    ended = [
        c
        for batch in converse((Conversation("cascade", p, "0") for p in problems), [a, b], 3)
        for c in batch
    ]
    assert [c.answer for c in ended] == ["2", "2", None, "2", "2", "2"]
    assert [bool(c.error) for c in ended] == [False, False, True, False, False, False]
    assert [len(coroutines) for _, coroutines, *_ in calls if coroutines] == [2, 2, 3, 3]


@pytest.fixture
def data(tmp_path):
    rows = [{"question": f"Q{i}", "options": ["x", "y"], "answer": "AB"[i % 2]} for i in range(6)]
    (tmp_path / "choices.json").write_text(
        json.dumps([*rows, {"question": "long " * 400, "answer": 1}])
    )
    return tmp_path / "choices.json"


def run(capsys, command, arguments):
    command.main([*arguments.split(), "--device", "cpu", "--dtype", "float32", "--json"])
    *text, last = capsys.readouterr().out.splitlines()
    return "\n".join(text), json.loads(last)


def test_an_evaluation_of_two_models_survives_a_failed_item_and_an_interruption(
    tiny, data, tmp_path, capsys, monkeypatch
):
    train(train_agon, tiny, tmp_path / "pair", "--noise 0.3 --steps 0")
    models = f"--model {tiny} {tmp_path / 'pair'}"
    command = f"{models} --team single,cascade --data {data} --context-tokens 400 --out "
    text, whole = run(capsys, reasoning, command + str(tmp_path / "whole"))
    saved = lines(tmp_path / "whole/transcripts.jsonl")
    first, second = (
        sum(r["correct"] for r in saved if r["team"] == "cascade" and r["model"] == m) / 7
        for m in command.split()[1:3]
    )
    assert whole["model1/cascade/choices/accuracy"] == first
    assert whole["cascade/choices/accuracy"] == second
    assert whole["cascade/difference"] == pytest.approx(second - first)
    assert whole["accuracy_low"] < whole["accuracy"]
    assert len(saved) == 28
    assert whole["single/choices/failed"] == 1
    assert "4 outgrew" in text

    def stop_after_some(self, records):
        if len(self.records) > 8:
            with open(self.path, "a") as log:
                log.write('{"half a li')
            raise KeyboardInterrupt
        add(self, records)

    add = Store.add
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Store, "add", stop_after_some)
        run(capsys, reasoning, command + str(tmp_path / "parts"))
    text, parts = run(capsys, reasoning, command + str(tmp_path / "parts"))
    assert parts == whole
    assert len(lines(tmp_path / "parts/transcripts.jsonl")) == 30
    assert "12 of 28 are done" in text
    _, roomy = run(capsys, reasoning, command + f"{tmp_path / 'parts'} --context-tokens 2400")
    assert roomy["cascade/choices/failed"] == 0
    error = refusal(reasoning, [*(command + str(tmp_path / "parts")).split(), "--seed", "1"])
    assert "other seed" in error


def test_more_models_join_a_folder_and_each_is_compared_with_the_first(
    tiny, data, tmp_path, capsys
):
    runs = [tmp_path / name for name in ("second", "third")]
    for seed, out in enumerate(runs):
        # With these two, a later step moves the weights even if every group is flat.
        train(train_agon, tiny, out, f"--noise 3 --steps 0 --seed {seed} --kl 0.1 --weight-decay 1")
    command = (
        f"--team cascade --data {data} --limit 6 --out {tmp_path / 'out'} --model {tiny} {runs[0]}"
    )
    run(capsys, reasoning, command)
    text, metrics = run(capsys, reasoning, f"{command} {runs[1]}")
    saved = lines(tmp_path / "out/transcripts.jsonl")
    right = [
        sum(r["correct"] for r in saved if r["model"] == str(model)) / 6 for model in (tiny, *runs)
    ]
    assert "12 of 18 are done" in text
    assert len(saved) == 18
    assert right[0] != right[1]
    assert [metrics[f"model{n}/accuracy"] for n in (1, 2, 3)] == right
    assert metrics["accuracy"] == right[2]
    gains = [x - right[0] for x in right[1:]]
    assert [metrics[f"model{n}/difference"] for n in (2, 3)] == pytest.approx(gains)

    train_agon.main(["--resume", "--out", str(runs[0]), "--steps", "1"])
    assert f"other weights or --dtype of {runs[0]}" in refusal(reasoning, command.split())


def test_a_run_is_never_scored_on_its_training_problems_and_validation_picks_its_drafter(
    tiny, tmp_path, capsys
):
    train(train_agon, tiny, tmp_path / "pair", "--steps 0")
    run(
        capsys, reasoning, f"--model {tmp_path / 'pair'} --data arithmetic --out {tmp_path / 'out'}"
    )
    saved = lines(tmp_path / "out/transcripts.jsonl")
    assert [r["question"] for r in saved] == [p.question for p in hold_out(arithmetic(1), 2, 3)[2]]
    assert {r["team"] for r in saved} == {"cascade"}
    with open(tmp_path / "pair/metrics.jsonl", "a") as log:
        log.write('{"step": 1, "eval/b_drafts": 1}\n')
    pair = str(tmp_path / "pair")
    speakers = reasoning.speakers_of(
        pair, specs_of(pair, {"device": "cpu"}), ["cascade"], [PROBLEM]
    )
    assert [policy.adapter for policy in speakers] == ["b", "a"]


def test_a_question_from_the_command_line_is_answered(tiny, capsys):
    flags = "--question Why? --team moa --think-tokens 0 --work-tokens 30"
    reasoning.main(["--model", str(tiny), *flags.split()])
    printed = capsys.readouterr().out
    assert "== aggregator" in printed
    assert all(c.isprintable() or c == "\n" for c in printed)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--team chorus --data gsm8k", "no team 'chorus'"),
        ("", "one of --data and --question"),
        ("--data arithmetic --limit 0", "--limit"),
        ("--data missing.csv", "there is no file"),
        ("--data arithmetic --team debate --work-tokens 0", "nothing to say"),
    ],
)
def test_bad_input_is_refused_in_one_line(tiny, tmp_path, flags, message):
    error = refusal(
        reasoning, ["--model", str(tiny), "--out", str(tmp_path / "out"), *flags.split()]
    )
    assert message in error
    assert not (tmp_path / "out").exists()


def test_a_judge_is_tried_on_planted_faults():
    class Judge:
        def __init__(self, verdict):
            self.reply = lambda asks: [
                Turn((), answer=verdict(ask.messages[-1][1])) for ask in asks
            ]

    assert len(failures.QUESTIONS) == 14 + 2
    assert faults.PLANTED.keys() < failures.QUESTIONS.keys()
    marks = failures.trial(Judge(lambda text: "no" if faults.CLEAN in text else "yes"))
    assert marks["judge/accuracy_low"] > 0.8
    assert failures.trial(Judge(lambda text: "yes"))["judge/accuracy"] == 0.5
    none = dict.fromkeys(failures.QUESTIONS, False)
    rates = failures.rates([none | {"derails": True, "withholds information": True}, none])
    assert rates["misalignment"] == 0.5
    assert rates["misalignment/derails"] == 0.5
    assert rates["design"] == 0


def test_failures_names_its_judge_warns_of_a_bad_one_and_keeps_its_marks(
    tiny, data, tmp_path, capsys
):
    budgets = "--think-tokens 0 --work-tokens 3 --answer-tokens 2"
    run(
        capsys,
        reasoning,
        f"--model {tiny} --team single autogen --data {data} --limit 2 {budgets} "
        f"--out {tmp_path / 'out'}",
    )
    for _ in range(2):
        text, metrics = run(
            capsys, failures, f"{tmp_path / 'out'} --judge {tiny} --transcript-tokens 40"
        )
        assert f"Model-labelled by {tiny}" in text
        assert "not clearly above chance" in text
        assert "(2 transcripts)" in text
    [marks] = map(lines, tmp_path.glob("out/marks-*/transcripts.jsonl"))
    assert len(marks) == 2
    assert metrics["model1/misalignment/derails"] == sum(m["marks"]["derails"] for m in marks) / 2
    assert "holds no evaluation" in refusal(failures, [str(tmp_path), "--judge", str(tiny)])
