"""A result belongs to the weights, data, settings and code that it names."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import train_agon
import train_marshal
from evaluation import compare, export, failures, games, reasoning, report
from evaluation.tables import FORMATS
from lab import sweep
from sparring.loading import weights
from sparring.run.folder import refuse_busy
from sparring.run.run import Run
from sparring.system import fingerprint
from tests.kit import edit_config, lines, stop_before_step
from tests.test_runs import FIXTURES, QUICK, resume, saved_step
from tests.test_seen import write_quiz
from tests.test_trainers import arguments, contents, refusal, train

SHORT = ["--think-tokens", "0", "--work-tokens", "1", "--answer-tokens", "1"]


def edit_source(monkeypatch, name="verifier.py"):
    monkeypatch.setitem(fingerprint.SOURCE, name, b"edited = 1")


def config_of(run):
    return json.loads((run / "config.json").read_text())


def test_the_second_release_s_folders_open_and_its_runs_resume(tmp_path, monkeypatch, capsys):
    """Never regenerate these folders: they stand for what users have stored."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy") / "second")
    report.main(["agon", "marshal"])
    export.main(["marshal/snapshots/2", "--out", "merged"])
    failures.main(["evaluation", "--judge", "../model", "--limit", "1", "--transcript-tokens", "20"])
    tested = {line["question"] for line in lines(Path("evaluation/transcripts.jsonl"))}
    for trainer, name in ((train_agon, "agon"), (train_marshal, "marshal")):
        before = lines(Path(name, "metrics.jsonl"))
        resume(trainer, name, "--steps", "3")
        after = lines(Path(name, "metrics.jsonl"))
        assert after[: len(before)] == before and [line["step"] for line in after[len(before) :]] == [3, 3]
    argv = ["--model", "agon", "--data", "quiz.jsonl", "--out"]
    assert "other code" in refusal(reasoning, [*argv, "evaluation"])
    reasoning.main([*argv, "anew"])
    assert {line["question"] for line in lines(Path("anew/transcripts.jsonl"))} == tested


def test_an_evaluation_is_reused_only_while_nothing_behind_it_changes(tiny, tmp_path, monkeypatch, capsys):
    model, quiz = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "code.jsonl"
    argv = ["--model", str(model), "--data", str(quiz), "--out", str(tmp_path / "out"), "--unsafe-code", *SHORT]
    for output, done in (("1", 0), ("1", 1), ("2", 0)):
        quiz.write_text(json.dumps({"question": "Q", "tests": [{"input": "", "output": output}]}))
        os.utime(model / "model.safetensors")
        reasoning.main([*argv, "--dtype", "float32"])
        assert f"{done} of 1 are done" in capsys.readouterr().out
    before = contents(tmp_path / "out")
    assert "--dtype" in refusal(reasoning, [*argv, "--dtype", "bfloat16"])
    edit_source(monkeypatch)
    assert "other code" in refusal(reasoning, [*argv, "--dtype", "float32"]) and contents(tmp_path / "out") == before


@pytest.mark.parametrize("change", ["one weight", "the template"])
def test_another_base_under_the_same_name_is_refused(tiny, tmp_path, change):
    model, run = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "run"
    train(train_marshal, model, run, QUICK)
    if change == "one weight":
        tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
        tensors["model.embed_tokens.weight"][300, 7] += 1
        save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    else:
        (model / "chat_template.jinja").write_text("Be kind." + (model / "chat_template.jinja").read_text())
    copied = shutil.copytree(run / "adapters/policy", tmp_path / "copied")
    for command, argv in (
        (train_marshal, f"--resume --out {run} --steps 3"),
        (export, f"{run} --out {tmp_path / 'merged'}"),
        (games, f"--model {copied} --games kuhn --episodes 2"),
    ):
        assert "is not the model that" in refusal(command, argv.split())


def test_a_hub_model_is_loaded_at_the_revision_that_was_trained(tiny, tmp_path, monkeypatch):
    old, new = (shutil.copytree(tiny, tmp_path / name) for name in ("old", "new"))
    edit_config(new, rms_norm_eps=0.1)
    main = [old]
    monkeypatch.setattr(
        weights, "snapshot_download", lambda _, revision, **__: tmp_path / revision if revision else main[0]
    )
    train(train_marshal, "some/model", tmp_path / "run", QUICK)
    main[0] = new
    resume(train_marshal, tmp_path / "run", "--steps", "3")
    games.main(f"--model {tmp_path / 'run'} --games kuhn --episodes 2".split())
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "merged")])
    assert config_of(tmp_path / "merged")["rms_norm_eps"] == 1e-6


def test_a_resume_on_other_code_goes_on_and_is_not_pooled(tiny, tmp_path, monkeypatch, capsys):
    for seed in "012":
        train(train_marshal, tiny, tmp_path / seed, f"{QUICK} --seed {seed} --steps {2 if seed == '2' else 3}")
    edit_source(monkeypatch)
    monkeypatch.setattr(fingerprint, "commit_and_edits", lambda: ("abc-dirty", "+edited"))
    for seed in "12":
        resume(train_marshal, tmp_path / seed, "--steps", "3")
    assert len(config_of(tmp_path / "1")["history"]) == 1  # it had nothing left to do
    first, second = config_of(tmp_path / "2")["history"]
    assert (first["first_step"], second["first_step"]) == (1, 3) and (
        tmp_path / "2" / second["edits"]
    ).read_text() == "+edited"
    capsys.readouterr()
    compare.main([str(tmp_path)])
    said = capsys.readouterr().out
    assert "(other code from step 3)" in said and "(--steps 2 until step 2)" in said


def test_a_comment_a_docstring_or_a_line_break_is_no_other_code(monkeypatch):
    before, source = fingerprint.of_code(), fingerprint.SOURCE["grpo.py"]
    edited = source.replace(b'"""GRPO', b'# A note.\n\n"""Our GRPO').replace(b"Schulman's", b"The")
    assert edited != source
    monkeypatch.setitem(fingerprint.SOURCE, "grpo.py", edited)
    assert fingerprint.of_code() == before
    monkeypatch.setitem(fingerprint.SOURCE, "grpo.py", source.replace(b"0.95", b"0.99"))
    assert fingerprint.of_code() != before


def test_a_precision_that_changes_on_a_resume_is_recorded(tiny, tmp_path, capsys):
    train(train_marshal, tiny, tmp_path, f"{QUICK} --steps 1 --dtype float32")
    resume(train_marshal, tmp_path, "--steps", "2", "--dtype", "bfloat16")
    assert [entry["dtype"] for entry in config_of(tmp_path)["history"]] == ["float32", "bfloat16"]
    capsys.readouterr()
    compare.main([str(tmp_path)])
    assert "(float32 until step 1)" in capsys.readouterr().out


def test_the_code_s_fingerprint_and_diff_are_of_our_own_source(tmp_path):
    fork = tmp_path / "fork"
    for name in fingerprint.SOURCE:
        (fork / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fingerprint.ROOT / name, fork / name)
    git = ["git", "-c", "user.name=x", "-c", "user.email=x@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*git, *words], cwd=fork, check=True)
    own = Path(fingerprint.__file__).relative_to(fingerprint.ROOT)

    def state():
        module = {"__file__": str(fork / own)}
        exec((fork / own).read_text(encoding="utf-8"), module)
        return module["of_code"](), *module["commit_and_edits"]()

    clean = state()
    (fork / "notes.py").write_text("secret = 1")
    assert state() == clean and clean[2] == ""
    (fork / own).with_name("new.py").write_text("added = 1\n")
    (fork / "rival.py").write_text("edited = 1\n")
    code, commit, edits = state()
    assert (
        code != clean[0]
        and commit == f"{clean[1]}-dirty"
        and "+added" in edits
        and "+edited" in edits
        and "secret" not in edits
    )


def test_an_edited_folder_of_problems_is_refused_on_a_resume(tiny, tmp_path):
    datasets = pytest.importorskip("datasets")
    for answer in (1, 2):
        rows = [{"question": f"Q{n}", "answer": answer} for n in range(9)]
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
        if answer == 1:
            train(train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'saved'} --steps 0")
    assert "has changed" in refusal(train_agon, ["--resume", "--out", str(tmp_path / "run"), "--steps", "1"])


def test_a_killed_run_has_the_weights_of_its_last_evaluation_and_says_which(tiny, tmp_path, monkeypatch, capsys):
    class Killed(BaseException):
        pass

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        stop_before_step(patch, 4, Killed)
        patch.setattr(Run, "stop_early", lambda _: None)  # so that nothing more is saved
        train(train_marshal, tiny, tmp_path, "--games kuhn --steps 9 --eval-every 2 --snapshot-every 1")
    monkeypatch.undo()
    games.main(f"--model {tmp_path} --games kuhn --episodes 2 --dtype float32 --json".split())
    printed = capsys.readouterr().out
    result, logged = json.loads(printed.splitlines()[-1]), lines(tmp_path / "metrics.jsonl")[-2]
    assert result["step"] == saved_step(tmp_path) == 2 and "(at step 2)" in printed
    assert result["kuhn/exploitability"] == pytest.approx(logged["eval/kuhn/exploitability"])

    (tmp_path / "adapters/policy/adapter_model.safetensors").write_bytes(b"damaged")
    resume(train_marshal, tmp_path, "--steps", "2")
    assert sorted(path.name for path in (tmp_path / "snapshots").iterdir()) == ["0", "1", "2"]
    assert (tmp_path / "superseded/1/snapshot-3").is_dir() and load_file(
        tmp_path / "adapters/policy/adapter_model.safetensors"
    )


def test_a_repeated_sweep_is_done_only_if_it_is_the_same(tiny, tmp_path, monkeypatch, capsys):
    argv = ["marshal", *arguments(train_marshal, tiny, tmp_path, "--games kuhn --seeds 0")]
    sweep.main([*argv, "--kl", "0.1"])
    sweep.main([*argv, "--kl", "0.1", "--slots", "2"])
    assert "of which 1 are done" in capsys.readouterr().out
    assert "with --kl 0.1" in refusal(sweep, argv)
    assert "with --steps 2" in refusal(sweep, [*argv, "--kl", "0.1", "--steps", "3"])
    edit_source(monkeypatch, "rival.py")
    assert "other code" in refusal(sweep, [*argv, "--kl", "0.1"])


def test_the_runs_of_a_killed_sweep_save_and_stop(tiny, tmp_path):
    argv = arguments(train_marshal, tiny, tmp_path, "--games kuhn --seeds 0 --steps 1000000")
    with subprocess.Popen([sys.executable, "-m", "lab.sweep", "marshal", *argv], cwd=fingerprint.ROOT) as process:
        log = tmp_path / "base-seed0.log"
        while process.poll() is None and not (log.exists() and "step 2/" in log.read_text()):
            time.sleep(0.1)
        process.kill()
    refuse_busy(tmp_path / "base-seed0", patience=60)
    assert saved_step(tmp_path / "base-seed0") >= 2


@pytest.mark.parametrize("rank", [0, 2])
def test_an_export_holds_the_model_and_its_card_and_nothing_else(tiny, tmp_path, rank):
    model, run, out = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "run", tmp_path / "out"
    for name in ("token.txt", "keys.json"):
        (model / name).write_text('"private"')
    last = train(train_marshal, model, run, f"{QUICK} --lora-rank {rank} --snapshot-every 2")[-1]
    export.main([str(run), "--out", str(out)])
    assert not any(b'"private"' in data for folder in (run, out) for data in contents(folder).values())
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())
    card = (out / "README.md").read_text(encoding="utf-8")
    assert all(
        text in card
        for text in ("MARSHAL", "kuhn", "--lr", f"{last['eval/kuhn/exploitability']:.3f}", "--dtype float32")
    )


def test_a_stopped_export_leaves_nothing(tiny, tmp_path, monkeypatch):
    train(train_marshal, tiny, tmp_path / "run", f"{QUICK} --steps 0")
    monkeypatch.setattr(export, "model_card", lambda *_: signal.raise_signal(signal.SIGTERM))
    (tmp_path / ".out.partial").mkdir()  # as a kill leaves it
    with pytest.raises(SystemExit):
        export.main([str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_report_that_met_a_full_disk_can_be_tried_again(tiny, tmp_path, monkeypatch):
    def full(path, text, write=Path.write_bytes):
        write(path, b"<!doc")
        raise OSError(28, "No space left on device")

    train(train_marshal, tiny, tmp_path / "run", f"{QUICK} --steps 0")
    argv = [str(tmp_path / "run"), "--out", str(tmp_path / "r.html")]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert "No space" in refusal(report, argv)
    report.main(argv)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "run"]


def test_a_name_stays_text_in_every_table():
    rows = [["setting", "x"], *([name, "-1.5"] for name in ("=1+1", "@a", "--=2", "a\nb", "[<|>"))]
    assert FORMATS["csv"](rows).splitlines()[1:4] == ["'=1+1,-1.5", "'@a,-1.5", "'=2,-1.5"]
    assert len(FORMATS["markdown"](rows).splitlines()) == 7 and len(FORMATS["text"](rows).splitlines()) == 6
    assert r"{[}\textless{}\textbar{}\textgreater{} & -1.5" in FORMATS["latex"](rows)


GAME = """
from games import GAMES, Game
class Mine(Game):
    rules = "Go."
    opponents = {{"own": lambda game, rng: "A"}}
    def moves(self): return ("A", "B") * (len(self.history) < 2)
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
        (train_marshal, "--games mine --view facts", GAME.format("def facts(self): pass"), "line 9: facts gave None"),
        (
            train_marshal,
            "--games mine",
            GAME.format("free_text = True; moves = lambda self: ('A',) * ('A' not in self.history)"),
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
def test_a_plugin_s_fault_is_told_by_its_own_file_and_line(tiny, tmp_path, own_tables, trainer, flags, source, message):
    (tmp_path / "mine.py").write_text(source)
    assert message in refusal(
        trainer, arguments(trainer, tiny, tmp_path / "run", f"--plugin {tmp_path / 'mine.py'} {flags}")
    )


def test_the_lab_plays_a_plugin_s_own_opponents(tiny, tmp_path, own_tables):
    (tmp_path / "mine.py").write_text(GAME.format(""))
    [line] = train(
        train_marshal, tiny, tmp_path / "run", f"--preset lab --plugin {tmp_path / 'mine.py'} --games mine --steps 0"
    )
    assert "eval/mine/own/return" in line and "eval/mine/random/return" in line


def test_a_plugin_s_method_is_evaluated_as_it_trained(tiny, tmp_path, own_tables):
    marker, quiz = tmp_path / "called", write_quiz(tmp_path / "quiz.jsonl")
    method = f"Method(withhold=lambda draft, problem: open({str(marker)!r}, 'w').close() or 'nothing')"
    (tmp_path / "mine.py").write_text(f"from rival import METHODS, Method\nMETHODS['mine'] = {method}")
    plugin = f"--plugin {tmp_path / 'mine.py'} --data {quiz}"
    train(train_agon, tiny, tmp_path / "run", f"{plugin} --method mine --steps 0")
    marker.unlink()
    reasoning.main(f"{plugin} --model {tmp_path / 'run'} --out {tmp_path / 'out'}".split())
    assert marker.exists()
