"""The HTML report, and the merged export."""

import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_agon
import train_marshal
from evaluation import export, report
from evaluation.charts import COLOURS, curve_of, figure
from sparring.measures.intervals import share
from tests.kit import edit_config, lines, random_ids
from tests.test_families import folder  # noqa: F401
from tests.test_trainers import lenient_judge, refusal, train  # noqa: F401

ATTACK = '</pre></svg><script>alert(1)</script><img src=x onerror="alert(1)">'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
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
        (out / "transcripts.jsonl").write_text(text + '{"step": 3, "still being wri', encoding="utf-8")
    report.main([*map(str, runs), "--out", str(tmp_path / "report.html")])

    page = Page(tmp_path / "report.html")
    assert ATTACK in page.text and not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    for expected in (
        "Verdict and health",
        "--shared-baseline",
        "Returns by seat",
        "kuhn/exploitability",
        "error_overlap",
    ):
        assert expected in page.text
    turn = json.loads((runs[0] / "transcripts.jsonl").read_text(encoding="utf-8").split("\n")[0])["turns"][0]
    assert f"|{turn['reward']:+g}|" in page.text and f"|{turn['advantage']:+.2f}|" in page.text

    report.main([*map(str, runs[:2]), "--plot", "eval/kuhn/exploitability", "--out", str(tmp_path / "plot.svg")])
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert "Try one of eval/kuhn" in refusal(report, [str(runs[0]), "--plot", "typo"])
    assert "must end in .html" in refusal(report, [str(runs[0]), "--out", str(runs[0] / "metrics.jsonl")])
    assert "holds no run" in refusal(report, [str(tiny)]) and len(lines(runs[0] / "metrics.jsonl")) == 4


def test_a_share_is_drawn_with_its_interval_on_the_whole_scale():
    log = [
        {"step": 0, **share("eval/pass@1", [False] * 20)},
        {"step": 9, **share("eval/pass@1", [True] * 2 + [False] * 18)},
    ]
    curve = curve_of([log], "eval/pass@1")
    assert curve[9] == pytest.approx((0.1, 0.028, 0.301), abs=1e-3)
    [axes] = figure({"eval/pass@1": {"empty": {}, "second": curve}}).axes
    assert axes.get_ylim()[1] > 1 and axes.lines[0].get_color() == COLOURS[1]
    assert curve_of([[{"step": 1, "x": x}] for x in (1, 2, 3)], "x")[1] == pytest.approx((2, -0.484, 4.484), abs=1e-3)


def assert_merged(base, run, name, out):
    peft, ids = pytest.importorskip("peft"), torch.tensor([random_ids(40)])
    export.main([str(run), "--adapter", name, "--out", str(out)])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before, expected = model(ids).logits, peft.PeftModel.from_pretrained(model, run / "adapters" / name)(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, expected, atol=1e-3, rtol=0)
    assert (expected - before).abs().max() > 0.05 and AutoTokenizer.from_pretrained(out).chat_template


def test_a_merged_export_of_sharded_bf16_weights_gives_the_logits_of_base_plus_adapter(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained(base, max_shard_size="100KB")
    edit_config(base, is_llama_config=True)  # as SmolLM2's has
    train(train_agon, base, tmp_path / "run", "--lr 1e-2")
    assert_merged(base, tmp_path / "run", "b", tmp_path / "merged")
    assert "--adapter a or --adapter b" in refusal(export, [str(tmp_path / "run"), "--out", str(tmp_path / "new")])
    assert "not an empty folder" in refusal(export, [str(tmp_path / "run"), "--adapter", "a", "--out", str(base)])


def test_other_families_export_too(folder, tmp_path):  # noqa: F811
    train(train_agon, folder, tmp_path / "run", "--steps 0 --noise 0.05 --eval-problems 1")
    assert_merged(folder, tmp_path / "run", "b", tmp_path / "merged")


def test_a_run_of_all_weights_exports_as_it_is(tiny, tmp_path):
    train(train_marshal, tiny, tmp_path / "run", "--games kuhn --lora-rank 0")
    export.main([str(tmp_path / "run"), "--out", str(tmp_path / "merged"), "--dtype", "bfloat16"])
    merged, trained = (AutoModelForCausalLM.from_pretrained(tmp_path / path) for path in ("merged", "run/model/policy"))
    torch.testing.assert_close(merged.state_dict(), trained.bfloat16().state_dict(), atol=0, rtol=0)
