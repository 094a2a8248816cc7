"""A run's HTML report, and its TensorBoard log."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import train_agon
import train_marshal
from evaluation import compare, report
from evaluation.charts import COLOURS, curve_of, figure
from evaluation.settings import runs_in, settings_of
from sparring.measures.intervals import share
from sparring.run.health import late_faults
from sparring.system.files import append_lines
from tests.kit import edit_config, lines
from tests.trainers import QUICK_KUHN, STEADY_KUHN, refusal, train

pytestmark = pytest.mark.usefixtures("lenient_judge")


ATTACK = '</pre></svg><script>alert(1)</script><img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data + "|"


def test_a_page_about_both_trainers_shows_credit_and_keeps_text_as_text(tiny, tmp_path):
    runs = [tmp_path / name for name in ("kuhn0", "kuhn1", "<img src=x>", "pair")]
    for out, flags in zip(runs, ("", "--seed 1", "--shared-baseline"), strict=False):
        train(train_marshal, tiny, out, f"--games kuhn {flags}")
    train(train_agon, tiny, runs[3])
    for out in runs:
        text = (out / "transcripts.jsonl").read_text(encoding="utf-8")
        field = r'"(question|gold|shown|thought|working|answer|prompt|game)": "'
        text = re.sub(field, lambda match: match[0] + json.dumps(ATTACK)[1:-1], text)
        (out / "transcripts.jsonl").write_text(
            text + '{"step": 3, "still being wri', encoding="utf-8"
        )
    report.main([*map(str, runs), "--out", str(tmp_path / "report.html")])

    page = Page(tmp_path / "report.html")
    assert ATTACK in page.text
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    for expected in (
        "Verdict and health",
        runs[1].name,
        "Returns by seat",
        "kuhn/exploitability",
        "what the challenger read",
    ):
        assert expected in page.text
    turn = json.loads((runs[0] / "transcripts.jsonl").read_text(encoding="utf-8").split("\n")[0])[
        "turns"
    ][0]
    assert f"|{turn['reward']:+g}|" in page.text
    assert f"|{turn['advantage']:+.2f}|" in page.text

    plot = ["--metric", "kuhn/exploitability", "--plot", str(tmp_path / "plot.svg")]
    compare.main([*map(str, runs[:2]), *plot])
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    error = refusal(report, [str(runs[0]), "--out", str(runs[0] / "metrics.jsonl")])
    assert "must end in .html" in error
    assert "holds no run" in refusal(report, [str(tiny)])
    assert len(lines(runs[0] / "metrics.jsonl")) == 4


def test_a_share_is_drawn_with_its_interval_on_the_whole_scale():
    log = [
        {"step": 0, **share("eval/pass@1", [False] * 20)},
        {"step": 9, **share("eval/pass@1", [True] * 2 + [False] * 18)},
    ]
    curve = curve_of([log], "eval/pass@1")
    assert curve[9] == pytest.approx((0.1, 0.028, 0.301), abs=1e-3)
    [axes] = figure({"eval/pass@1": {"empty": {}, "second": curve}}).axes
    assert axes.get_ylim()[1] > 1
    assert axes.lines[0].get_color() == COLOURS[1]
    three_seeds = [[{"step": 1, "x": x}] for x in (1, 2, 3)]
    assert curve_of(three_seeds, "x")[1] == pytest.approx((2, -0.484, 4.484), abs=1e-3)


def test_a_report_does_not_overwrite_another_page(finished_run, tmp_path):
    (tmp_path / "mine.html").write_text("<p>my notes")
    error = refusal(report, [str(finished_run), "--out", str(tmp_path / "mine.html")])
    assert "is not a sparring report" in error
    assert (tmp_path / "mine.html").read_text() == "<p>my notes"
    for _ in range(2):
        report.main([str(finished_run), "--out", str(tmp_path / "r.html")])


def test_a_report_that_met_a_full_disk_can_be_tried_again(tiny, tmp_path, monkeypatch):
    def full(path, text, write=Path.write_bytes):
        write(path, b"<!doc")
        raise OSError(28, "No space left on device")

    train(train_marshal, tiny, tmp_path / "run", f"{QUICK_KUHN} --steps 0")
    argv = [str(tmp_path / "run"), "--out", str(tmp_path / "r.html")]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert "No space" in refusal(report, argv)
    report.main(argv)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "run"]


def test_tensorboard_has_each_step_once_after_a_resume(tiny, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(train_marshal, tiny, tmp_path, f"{STEADY_KUHN} --steps 1 --tensorboard")
    train_marshal.main(f"--resume --steps 2 --out {tmp_path}".split())
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    logged = [
        line["grad_norm"] for line in lines(tmp_path / "metrics.jsonl") if "grad_norm" in line
    ]
    assert [event.step for event in found] == [1, 2]
    assert [event.value for event in found] == pytest.approx(logged)


def test_seeds_that_end_at_different_steps_have_one_last_point(tiny, tmp_path):
    train(train_agon, tiny, tmp_path / "template", "--steps 0")
    flags = json.loads((tmp_path / "template/config.json").read_text())["flags"]
    for seed, (steps, score) in enumerate([(3, 0.2), (5, 0.8)]):
        folder = shutil.copytree(tmp_path / "template", tmp_path / f"runs/agon-seed{seed}")
        edit_config(folder, flags=flags | {"seed": seed, "steps": steps, "tokens": 100})
        (folder / "metrics.jsonl").unlink()
        training = [{"step": step, "pass@1": score} for step in range(1, steps + 1)]
        log = [{"step": 0, "eval/pass@1": 0.0}, *training, {"step": steps, "eval/pass@1": score}]
        append_lines(folder / "metrics.jsonl", log)
    [setting] = settings_of(runs_in([tmp_path / "runs"]))
    curve = curve_of(setting.logs, "eval/pass@1")
    assert list(curve) == [0, 5]
    assert curve[5][0] == pytest.approx(0.5)
    assert list(curve_of(setting.logs, "pass@1")) == [1, 2, 3]


@pytest.mark.parametrize("model, faults", [("lab", 0), ("Qwen/Qwen3-4B", 1)])
def test_only_the_lab_s_replies_are_meant_to_be_cut_off(model, faults):
    assert len(late_faults([{"well_formed": 0.4}], model, "float32")) == faults
