"""What each preset sets, and how a run and --help show it."""

import shutil
from dataclasses import replace

import pytest

import train_agon
import train_marshal
from sparring.loading.spec import ModelSpec
from sparring.run.command_line import parse
from sparring.run.presets import departures
from tests.trainers import both, preset_of
from train_agon import fitted_to_model


@pytest.mark.parametrize(
    "size, parameters, band", [("0.6B", 0.6e9, "easy"), ("4B", 4.0e9, "medium")]
)
def test_the_default_band_follows_the_model_s_size(
    tiny_qwen3, qwen3_files, tmp_path, monkeypatch, size, parameters, band
):
    shutil.copytree(tiny_qwen3, tmp_path / "model")
    shutil.copyfile(qwen3_files / f"Qwen3-{size}/config.json", tmp_path / "model/config.json")
    flags = preset_of(train_agon, "--model", str(tmp_path / "model"), "--device", "cpu")
    assert ModelSpec(flags).parameters() == pytest.approx(parameters, rel=0.01)
    fitted = fitted_to_model(flags)
    assert fitted.data == f"deepmath-{band}"
    assert fitted.work_tokens == (3072 if size == "4B" else 1024)
    assert fitted_to_model(replace(flags, work_tokens=1024)).work_tokens == 1024


def test_a_run_says_where_it_departs_from_the_paper():
    assert not departures(parse(train_marshal.MarshalFlags, ["--preset", "paper"]))
    said = departures(
        parse(train_marshal.MarshalFlags, ["--advantage", "trajectory", "--updates", "1"])
    )
    assert "--advantage trajectory (paper: turn)" in said
    assert "clips do nothing" in said


@both
def test_help_shows_each_preset(trainer, capsys):
    with pytest.raises(SystemExit):
        trainer.main(["--help"])
    assert "[cuda; lab: cpu, cpu: cpu]" in " ".join(capsys.readouterr().out.split())


def test_help_shows_what_the_chosen_preset_and_games_give(capsys):
    with pytest.raises(SystemExit):
        train_marshal.main(["--preset", "cpu", "--games", "tictactoe", "--help"])
    assert "games of each kind in a step [48]" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("preset", ["lab", "cpu"])
def test_a_preset_knows_a_game_however_it_is_listed(preset):
    tidy = preset_of(train_marshal, "--preset", preset, "--games", "kuhn")
    untidy = preset_of(train_marshal, "--preset", preset, "--games", " kuhn, kuhn")
    assert vars(untidy) | {"games": "kuhn"} == vars(tidy)


@both
def test_the_flags_class_is_the_gpu_preset(trainer):
    bare = preset_of(trainer)
    assert bare == type(bare)() == preset_of(trainer, "--preset", "gpu")


def test_agon_s_flags_train_as_they_are(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train_agon, "evaluate", lambda *_: ({"skipped": 1}, []))
    run = train_agon.train(
        train_agon.AgonFlags(model=str(tiny), device="cpu", data="arithmetic", steps=0)
    )
    assert run.folder.parent.name == "runs"
    assert run.flags["work_tokens"] == 1024


@pytest.mark.parametrize(
    "flags, baseline",
    [
        ("", "index"),
        ("--preset lab --games mini_hanabi", "index"),
        ("--preset lab --games hanabi3", "index"),
        ("--preset lab --games kuhn,mini_hanabi", "index"),
        ("--preset cpu --games simple_hanabi", "index"),
        ("--preset paper", "seat"),
        ("--preset lab", "seat"),
        ("--preset lab --games kuhn", "deal"),
        ("--preset lab --games leduc", "seat"),
        ("--preset cpu", "seat"),
        ("--shared-baseline", "seat"),
    ],
)
def test_every_preset_has_turn_level_credit_and_hanabi_s_have_our_baseline(flags, baseline):
    chosen = preset_of(train_marshal, *flags.split())
    assert (chosen.advantage, chosen.baseline) == ("turn", baseline)
