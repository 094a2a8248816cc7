"""A result belongs to the weights, data, settings and code that it names."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import train_agon
import train_marshal
from evaluation import compare, export, games, reasoning
from sparring.loading import weights
from sparring.system import fingerprint
from tests.kit import edit_config, lines
from tests.trainers import QUICK_KUHN, contents, edit_source, refusal, resume, train

SHORT = ["--think-tokens", "0", "--work-tokens", "1", "--answer-tokens", "1"]


def config_of(run):
    return json.loads((run / "config.json").read_text())


def test_an_evaluation_is_reused_only_while_nothing_behind_it_changes(
    tiny, tmp_path, monkeypatch, capsys
):
    model = shutil.copytree(tiny, tmp_path / "model")
    quiz = tmp_path / "code.jsonl"
    argv = [
        "--model",
        str(model),
        "--data",
        str(quiz),
        "--out",
        str(tmp_path / "out"),
        "--unsafe-code",
        *SHORT,
    ]
    for output, done in (("1", 0), ("1", 1), ("2", 0)):
        quiz.write_text(json.dumps({"question": "Q", "tests": [{"input": "", "output": output}]}))
        os.utime(model / "model.safetensors")
        reasoning.main([*argv, "--dtype", "float32"])
        assert f"{done} of 1 are done" in capsys.readouterr().out
    before = contents(tmp_path / "out")
    assert "--dtype" in refusal(reasoning, [*argv, "--dtype", "bfloat16"])
    edit_source(monkeypatch)
    assert "other code" in refusal(reasoning, [*argv, "--dtype", "float32"])
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("change", ["one weight", "the template"])
def test_another_base_under_the_same_name_is_refused(tiny, tmp_path, change):
    model = shutil.copytree(tiny, tmp_path / "model")
    run = tmp_path / "run"
    train(train_marshal, model, run, QUICK_KUHN)
    if change == "one weight":
        tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
        tensors["model.embed_tokens.weight"][300, 7] += 1
        save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    else:
        (model / "chat_template.jinja").write_text(
            "Be kind." + (model / "chat_template.jinja").read_text()
        )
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
        weights,
        "snapshot_download",
        lambda _, revision, **__: tmp_path / revision if revision else main[0],
    )
    train(train_marshal, "some/model", tmp_path / "run", QUICK_KUHN)
    main[0] = new
    resume(train_marshal, tmp_path / "run", "--steps", "3")
    games.main(f"--model {tmp_path / 'run'} --games kuhn --episodes 2".split())
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "merged")])
    assert config_of(tmp_path / "merged")["rms_norm_eps"] == 1e-6


def test_a_resume_on_other_code_goes_on_and_is_not_pooled(tiny, tmp_path, monkeypatch, capsys):
    for seed in "012":
        train(
            train_marshal,
            tiny,
            tmp_path / seed,
            f"{QUICK_KUHN} --seed {seed} --steps {2 if seed == '2' else 3}",
        )
    edit_source(monkeypatch)
    monkeypatch.setattr(fingerprint, "commit_and_edits", lambda: ("abc-dirty", "+edited"))
    for seed in "12":
        resume(train_marshal, tmp_path / seed, "--steps", "3")
    assert len(config_of(tmp_path / "1")["history"]) == 1  # it had nothing left to do
    first, second = config_of(tmp_path / "2")["history"]
    assert first["first_step"] == 1
    assert second["first_step"] == 3
    assert (tmp_path / "2" / second["edits"]).read_text() == "+edited"
    capsys.readouterr()
    compare.main([str(tmp_path)])
    said = capsys.readouterr().out
    assert "^ other code from step 3; --steps 2 until step 2" in said


def test_a_comment_a_docstring_or_a_line_break_is_no_other_code(monkeypatch):
    before = fingerprint.of_code()
    source = fingerprint.SOURCE["grpo.py"]
    edited = source.replace(b'"""GRPO', b'# A note.\n\n"""Our GRPO').replace(b"Schulman's", b"The")
    assert edited != source
    monkeypatch.setitem(fingerprint.SOURCE, "grpo.py", edited)
    assert fingerprint.of_code() == before
    monkeypatch.setitem(fingerprint.SOURCE, "grpo.py", source.replace(b"0.95", b"0.99"))
    assert fingerprint.of_code() != before


def test_a_precision_that_changes_on_a_resume_is_recorded(tiny, tmp_path, capsys):
    train(train_marshal, tiny, tmp_path, f"{QUICK_KUHN} --steps 1 --dtype float32")
    resume(train_marshal, tmp_path, "--steps", "2", "--dtype", "bfloat16")
    assert [entry["dtype"] for entry in config_of(tmp_path)["history"]] == ["float32", "bfloat16"]
    capsys.readouterr()
    compare.main([str(tmp_path)])
    assert "float32 until step 1" in capsys.readouterr().out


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
    assert state() == clean
    assert clean[2] == ""
    (fork / own).with_name("new.py").write_text("added = 1\n")
    (fork / "rival.py").write_text("edited = 1\n")
    code, commit, edits = state()
    assert code != clean[0]
    assert commit == f"{clean[1]}-dirty"
    assert "+added" in edits
    assert "+edited" in edits
    assert "secret" not in edits


def test_an_edited_folder_of_problems_is_refused_on_a_resume(tiny, tmp_path):
    datasets = pytest.importorskip("datasets")
    for answer in (1, 2):
        rows = [{"question": f"Q{n}", "answer": answer} for n in range(9)]
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
        if answer == 1:
            train(train_agon, tiny, tmp_path / "run", f"--data {tmp_path / 'saved'} --steps 0")
    error = refusal(train_agon, ["--resume", "--out", str(tmp_path / "run"), "--steps", "1"])
    assert "has changed" in error


@pytest.mark.usefixtures("lenient_judge")
def test_a_resume_is_refused_while_the_file_of_problems_differs(tiny, tmp_path):
    file = tmp_path / "sums.csv"
    rows = "question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(9))
    file.write_text(rows)
    train(train_agon, tiny, tmp_path / "run", f"--data {file} --steps 0")
    file.write_text(rows + "9 + 1?,10\n")
    error = refusal(train_agon, ["--resume", "--out", str(tmp_path / "run"), "--steps", "1"])
    assert "has changed" in error
    file.write_text(rows)
    resume(train_agon, tmp_path / "run", "--steps", "1")
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 1
