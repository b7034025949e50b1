"""The model card and the HTML report."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from cast_export.benchmarks import Chair, Pope, compare_completions
from cast_export.datasets import make_object_questions, read_dataset
from cast_export.dialogue import Completion
from cast_export.plan import Plan
from cast_export.record import Record
from cast_export.report import REPORT_FILE, write_card, write_report

MARKUP = "<script>alert(1)</script> | [link](x) *"
SAMPLES = read_dataset(None, samples=12).samples
HUB_BASE = {"name": "owner/Model", "revision": "abc123"}


def make_measured_plan():
    questions = make_object_questions(SAMPLES, "popular")
    pope, chair = Pope.from_objects(questions), Chair(SAMPLES)

    def make_completions(benchmark, *texts):
        return [
            [Completion(texts[index % len(texts)], (1,), 0.0) for index in range(len(request.prompts))]
            for request in benchmark.make_requests()
        ]

    captions = {
        "base": make_completions(chair, f"{MARKUP} Two zebras."),
        "steered": make_completions(chair, "A view."),
    }
    effect = {
        "data": f"held out of {MARKUP}",
        "images": 12,
        "comparisons": {
            "pope": compare_completions(
                pope, {"base": make_completions(pope, "Yes"), "steered": make_completions(pope, "Yes", "No")}
            ).as_dict(),
            "chair": compare_completions(chair, captions).as_dict(),
        },
        "drift": {"divergence": 0.02, "limit": 0.1},
        "problems": [],
    }
    metadata = {"effect": effect, "data": {"name": MARKUP, "samples": 12}, "recipe": {"recipe": "fitted"}}
    return Plan(
        np.ones((3, 2, 4)),
        [[1, 0], [-2, 0], [0, 0]],
        np.full((3, 2), 0.5),
        metadata=json.loads(json.dumps(metadata)),
    )


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def render_card(model_directory, record, plan):
    write_card(model_directory, record, plan)
    return ModelCard.load(model_directory / "README.md")


def render_page(model_directory, record, plan, examples=()):
    write_report(model_directory, record, plan, examples)
    return (model_directory / REPORT_FILE).read_text(encoding="utf-8")


def test_card_with_hub_base_shows_base_license_and_metrics(model_directory):
    details = {"licence": {"license": "apache-2.0"}, "warning": "Do not run this model in vLLM."}
    card = render_card(model_directory, Record("checkpoint", HUB_BASE, details), make_measured_plan())
    assert (card.data.base_model, card.data.license) == ("owner/Model", "apache-2.0")
    assert re.search(r"Accuracy ↑ +\| +50\.00 \| +100\.00 \| +\+50\.00", card.text)
    assert "Do not run this model in vLLM." in card.text
    assert "2 of its 6 attention heads" in card.text


def test_card_with_unmeasured_plan_claims_no_gain(model_directory):
    record, plan = Record("onnx", {"name": "local", "local_key": "k"}), Plan(np.ones((1, 1, 2)), [[1]])
    card = render_card(model_directory, record, plan)
    assert card.data.base_model is None
    for text in (card.text, ParsedPage(render_page(model_directory, record, plan)).text):
        assert "was not measured" in text and "was not verified" in text
        assert not re.search(r"improve|hallucinates less|Passed", text)


def test_card_and_report_with_failed_verification_show_failure(model_directory):
    record = Record("checkpoint", HUB_BASE, verification={"passed": False, "max_error": 0.5})
    assert "FAILED" in render_card(model_directory, record, make_measured_plan()).text
    assert "FAILED" in render_page(model_directory, record, make_measured_plan())


def test_card_and_report_with_markup_in_names_escape_it(model_directory):
    record, plan = Record("checkpoint", {"name": MARKUP}), make_measured_plan()
    rendered = MarkdownIt().enable("table").render(render_card(model_directory, record, plan).text)
    for page in (ParsedPage(rendered), ParsedPage(render_page(model_directory, record, plan))):
        assert not {"script", "em"}.intersection(page.tags)
        assert f"held out of {MARKUP}" in page.text
        assert f"{MARKUP}, 12 samples" in page.text


def test_report_with_examples_marks_hallucinated_objects(model_directory):
    record, plan, chair = Record("checkpoint", HUB_BASE), make_measured_plan(), Chair(SAMPLES[:2])
    assert not re.search(r"<img|https?:|<link|zebra", render_page(model_directory, record, plan))
    captions = {
        variant: [[Completion(text, (1,), 0.0)]] * 2
        for variant, text in (("base", f"{MARKUP} Two zebras."), ("steered", "A view."))
    }
    examples = [
        example | {"source": SAMPLES[0].image, "name": MARKUP} for example in chair.select_examples(captions)
    ]
    page = render_page(model_directory, record, plan, examples)
    assert page.count("Two <mark>zebras</mark>.") == page.count('<img src="data:image/jpeg') == 2
    assert "script" not in ParsedPage(page).tags


def test_card_example_code_generates_tokens(get_tiny_model, tmp_path, monkeypatch):
    model = tmp_path / "path/to/this/model"
    shutil.copytree(get_tiny_model("idefics3"), model)
    SAMPLES[0].image.open().save(tmp_path / "photo.jpg")
    code = render_card(model, Record("checkpoint", HUB_BASE), make_measured_plan()).text.split("```")[1]
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(code.removeprefix("python"), namespace)
    assert namespace["tokens"].shape[1] > namespace["inputs"]["input_ids"].shape[1]
    assert "pixel_values" in namespace["inputs"]


def test_card_with_markup_in_details_escapes_it(model_directory):
    details = {"warning": MARKUP, "method": MARKUP, "runtimes": {MARKUP: MARKUP}}
    card = render_card(model_directory, Record("checkpoint", HUB_BASE, details), make_measured_plan())
    page = ParsedPage(MarkdownIt().enable("table").render(card.text))
    assert "script" not in page.tags
    assert f"Warning: {MARKUP}" in page.text
    assert page.tags.count("a") == 1  # the paper
