"""Snapshots and cross-play, pass@k, test sets that stay unseen, and starting from a run."""

import json
import shutil
from itertools import combinations
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file

import sparring
import train_agon
import train_marshal
from evaluation import crossplay, export, games, play, reasoning
from evaluation.sampling import by_samples, pass_at
from grpo import Learner
from sparring.loading.adapter_files import read_lora_config
from tests.kit import chat_of, edit_config, lines
from tests.test_trainers import arguments, contents, lenient_judge, refusal, train, untimed  # noqa: F401

KUHN = "--games kuhn --lr 1e-2 --schedule constant --warmup 0"


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def kuhn(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "kuhn"
    train(train_marshal, tiny, out, f"{KUHN} --steps 3 --snapshot-every 2 --eval-every 2")
    return out


def test_a_snapshot_is_the_run_as_it_then_was(kuhn, capsys):
    assert sorted(path.name for path in (kuhn / "snapshots").iterdir()) == ["0", "2"]
    logged = {line["step"]: line.get("eval/kuhn/exploitability") for line in lines(kuhn / "metrics.jsonl")}
    games.main(f"--model {kuhn}/snapshots/2 --games kuhn --episodes 2 --opponents random,self --json".split())
    found = last_json(capsys)
    assert found["kuhn/exploitability"] == pytest.approx(logged[2], abs=1e-5) != pytest.approx(logged[3], abs=1e-5)
    assert found["kuhn/self/seat0/return"] == -found["kuhn/self/seat1/return"]
    assert "is a snapshot" in refusal(train_marshal, f"--resume --out {kuhn}/snapshots/0".split())


def test_a_cell_of_the_cross_play_table_is_that_match(kuhn, capsys):
    crossplay.main(f"{kuhn} --episodes 40 --json".split())
    table = last_json(capsys)
    assert {key.split("/")[0] for key in table} == {"kuhn_0", "kuhn_2", "kuhn"}
    games.main(f"--model {kuhn} --games kuhn --opponents {kuhn}/snapshots/0 --episodes 40 --json".split())
    assert last_json(capsys)["kuhn/kuhn_0/return"] == table["kuhn/kuhn_0/return"]
    assert len({table[f"kuhn/{column}/return"] for column in ("kuhn_0", "kuhn_2", "kuhn")}) > 1


def test_a_cycle_is_named_once_and_only_if_it_is_clear():
    wins = {("rock", "scissors"), ("scissors", "paper"), ("paper", "rock")}
    names = ("rock", "paper", "scissors")
    results = {(a, b): (((a, b) in wins) - ((b, a) in wins), 0.1) for a in names for b in names}
    assert crossplay.cycles(results) == [("rock", "scissors", "paper")]
    assert crossplay.cycles({pair: (value, 2) for pair, (value, _) in results.items()}) == []


@pytest.mark.parametrize("rank", [2, 0], ids=["on the same base", "on its own"])
def test_training_against_a_snapshot_resumes_to_the_same_run(rank, kuhn, tiny, tmp_path):
    flags = f"{KUHN} --lora-rank {rank} --opponent {kuhn}/snapshots/2"
    whole = train(train_marshal, tiny, tmp_path / "whole", flags)
    train(train_marshal, tiny, tmp_path / "parts", f"{flags} --steps 1")
    train_marshal.main(f"--resume --steps 2 --out {tmp_path}/parts".split())
    assert untimed(lines(tmp_path / "parts/metrics.jsonl"))[-2:] == untimed(whole)[-2:]
    assert all(len({t["seat"] for t in game["turns"]}) == 1 for game in lines(tmp_path / "whole/transcripts.jsonl"))


def test_play_opens_the_run_s_own_game(kuhn, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda prompt: "check" if "check" in prompt else "fold")
    play.main(["--model", str(kuhn)])
    assert "The model's card" in capsys.readouterr().out


def test_exporting_an_unfinished_run_says_which_step_it_is(kuhn, tmp_path, capsys):
    run = shutil.copytree(kuhn, tmp_path / "run")
    edit_config(run, flags=sparring.load_run(run).flags | {"steps": 9})
    export.main([str(run), "--out", str(tmp_path / "merged")])
    assert "(at step 3)" in capsys.readouterr().out


def test_an_adapter_for_serving_has_the_names_of_the_base_s_files(kuhn, tiny, tmp_path):
    base, out = shutil.copytree(tiny, tmp_path / "base"), tmp_path / "out"
    stored = {
        k.replace("model.", "model.language_model.", 1): x for k, x in load_file(tiny / "model.safetensors").items()
    }
    save_file(stored, base / "model.safetensors")
    out.mkdir()
    adapter = kuhn / "adapters/policy"
    export.write_for_serving(export.lora_for(base, weights(adapter)), read_lora_config(adapter), {}, out)
    modules = {key.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight" for key in weights(out)}
    assert len(modules) == 14 and modules <= set(stored)
    train(train_marshal, tiny, tmp_path / "again", f"{KUHN} --steps 0 --init-from {out}")
    torch.testing.assert_close(weights(tmp_path / "again/adapters/policy"), weights(kuhn / "adapters/policy"))


def test_rivals_that_start_from_one_adapter_differ_by_the_noise(kuhn, tiny, tmp_path, capsys):
    train(train_agon, tiny, tmp_path / "pair", f"--steps 0 --noise 0.01 --init-from {kuhn}")
    start, a, b = weights(kuhn / "adapters/policy"), *(weights(tmp_path / f"pair/adapters/{n}") for n in "ab")
    torch.testing.assert_close(a, start)
    assert torch.cat([(b[k] - a[k]).flatten() for k in a if "lora_B" in k]).std() == pytest.approx(0.01, rel=0.1)
    train(train_agon, tiny, tmp_path / "next", f"--steps 0 --noise 0.01 --init-from {tmp_path}/pair")
    torch.testing.assert_close(weights(tmp_path / "next/adapters/b"), b)

    reasoning.main(f"--model {tmp_path}/pair/adapters/b --question Why?".split())
    assert "== solver" in capsys.readouterr().out
    assert "--init-from" in refusal(train_agon, arguments(train_agon, tmp_path / "pair/adapters/b", tmp_path / "no"))


def test_starting_from_a_lora_of_only_q_and_v(kuhn, tiny, tmp_path):
    source = shutil.copytree(kuhn / "adapters/policy", tmp_path / "qv")
    kept = {key: x.clone() for key, x in weights(source).items() if "q_proj" in key or "v_proj" in key}
    save_file(kept, source / "adapter_model.safetensors")  # which the loaded tensors map, hence the clones
    train(train_marshal, tiny, tmp_path / "run", f"{KUHN} --steps 0 --init-from {source}")
    for key, x in weights(tmp_path / "run/adapters/policy").items():
        assert torch.equal(x, kept[key]) if key in kept else bool(x.any()) == ("lora_A" in key)


@pytest.mark.parametrize("rank", [2, 0])
def test_starting_from_a_run_that_trained_all_weights(rank, tiny, tmp_path):
    first = train(train_marshal, tiny, tmp_path / "first", f"{KUHN} --lora-rank 0")
    flags = f"{KUHN} --lora-rank {rank} --init-from {tmp_path}/first --resume"
    train(train_marshal, tiny, tmp_path / "second", f"{flags} --steps 1")
    second, key = train(train_marshal, tiny, tmp_path / "second", flags), "eval/kuhn/exploitability"
    assert second[0][key] == pytest.approx(first[-1][key], abs=1e-5) != pytest.approx(first[0][key], abs=1e-5)


def test_help_shows_what_the_chosen_preset_and_games_give(capsys):
    with pytest.raises(SystemExit):
        train_marshal.main(["--preset", "cpu", "--games", "tictactoe", "--help"])
    assert "games of each kind in a step [16]" in " ".join(capsys.readouterr().out.split())


def test_tensorboard_has_each_step_once_after_a_resume(tiny, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(train_marshal, tiny, tmp_path, f"{KUHN} --steps 1 --tensorboard")
    train_marshal.main(f"--resume --steps 2 --out {tmp_path}".split())
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    logged = [line["grad_norm"] for line in lines(tmp_path / "metrics.jsonl") if "grad_norm" in line]
    assert [event.step for event in found] == [1, 2] and [event.value for event in found] == pytest.approx(logged)


def test_pass_at_k_is_the_mean_over_every_choice_of_k():
    cases = [(n, c, k) for n in range(1, 7) for c in range(n + 1) for k in range(1, n + 1)]
    for n, c, k in cases:
        assert pass_at(k, n, c) == pytest.approx(fmean(map(any, combinations([1] * c + [0] * (n - c), k))))


def test_votes_worked_on_paper():
    answers = [["0.5", "3", r"\frac12", None], ["3", "3", "3", "1/2"]]
    records = [
        {"index": index, "answer": x, "correct": x not in ("3", None), "messages": [{"tokens": 5}, {"tokens": 2}]}
        for index, row in enumerate(answers)
        for x in row
    ]
    found = by_samples("t", records)
    assert [found[f"t/majority@{k}"] for k in (1, 2, 4)] == [3 / 8, (0.5 + 1 + 0 + 0.5) / 4, 0.5]
    assert (found["t/pass@4"], found["t/tokens@4"]) == (1, 28)


def problems_file(path, numbers):
    path.write_text("question,answer\n" + "".join(f"Is it Q{n}?,{n}\n" for n in numbers))
    return path


def golds_scored(tmp_path, *argv):
    out = tmp_path / f"test{len(list(tmp_path.glob('test*')))}"
    reasoning.main([*map(str, argv), "--out", str(out)])
    return {record["gold"] for record in lines(out / "transcripts.jsonl")}


@pytest.mark.parametrize("has_record", [True, False], ids=["today's run", "a first release's run"])
def test_training_problems_are_never_scored_as_a_test(has_record, tiny, tmp_path, capsys):
    data, run = problems_file(tmp_path / "p.csv", range(12)), tmp_path / "run"
    train(train_agon, tiny, run, f"--data {data} --steps 1")
    if not has_record:
        (run / "seen_questions.txt").unlink()
    own = golds_scored(tmp_path, "--model", run, "--data", data)
    copy = tmp_path / "copy.csv"
    copy.write_text(data.read_text().upper() + "Something new?,99\n")
    assert len(own) == 3 and golds_scored(tmp_path, "--model", run, "--data", copy) == own | {"99"}
    assert "9 of 13 were seen in training" in capsys.readouterr().out
    problems_file(data, range(13, -1, -1))
    if has_record:
        assert golds_scored(tmp_path, "--model", run, "--data", data) == own | {"12", "13"}
    else:
        assert "was seen in training" in refusal(reasoning, ["--model", str(run), "--data", str(data)])


def test_separate_test_data_and_a_system_prompt(tiny, tmp_path, monkeypatch, capsys):
    prompts, update = [], Learner.update
    spy = lambda self, turns, step: prompts.extend(t.prompt for t in turns) or update(self, turns, step)  # noqa: E731
    monkeypatch.setattr(Learner, "update", spy)
    data, test = problems_file(tmp_path / "a.csv", range(8)), problems_file(tmp_path / "b.csv", range(6, 10))
    train(train_agon, tiny, tmp_path / "run", f"--data {data} --test-data {test} --system-prompt Hurry! --steps 1")
    said = capsys.readouterr().out
    assert "2 of 4 were seen" in said and "6 problems to train on, 2 to validate, 2 to test" in said
    assert prompts and all("Hurry! Put the final" in chat_of(tiny).decode(ids) for ids in prompts)
    assert golds_scored(tmp_path, "--model", tmp_path / "run", "--data", test) == {"8", "9"}

    before = contents(tmp_path / "run")
    problems_file(test, range(5))
    assert "--test-data" in refusal(train_agon, f"--resume --steps 2 --out {tmp_path}/run".split())
    argv = arguments(train_agon, tiny, tmp_path / "none", f"--data {data} --test-data {test}")
    assert "every problem" in refusal(train_agon, argv) and contents(tmp_path / "run") == before


def test_more_samples_reuse_the_first_and_a_changed_model_is_not_taken_for_the_old(tiny, tmp_path, capsys):
    model, data = shutil.copytree(tiny, tmp_path / "model"), problems_file(tmp_path / "p.csv", range(2))
    argv = f"--model {model} --data {data} --work-tokens 3 --answer-tokens 2 --out {tmp_path}/out --json".split()
    reasoning.main(argv)
    reasoning.main([*argv, "--samples", "3"])
    assert {"single/p/pass@3", "single/p/majority@2"} < set(last_json(capsys))
    records = lines(tmp_path / "out/transcripts.jsonl")
    assert len(records) == len({record["messages"][0]["text"] for record in records}) == 6
    edit_config(model, rope_theta=500)
    assert "other weights or --dtype of" in refusal(reasoning, argv)
