"""scripts/demo.py, on fixed answers and on a tiny model."""

from cast_export.datasets import ObjectQuestion
from cast_export.datasets.image_lookup import ImageName
from cast_export.inference.generator import TorchGenerator
from scripts import demo

# (is_present, base answer, steered answer)
CASES = [
    *[(False, True, False)] * 3,
    (False, True, True),
    (False, False, False),
    *[(True, True, False)] * 2,
    (True, False, True),
    (True, True, True),
]
LABELS, BASE, STEERED = zip(*CASES, strict=True)
QUESTIONS = [ObjectQuestion(ImageName("a.png", "a"), "apple", is_present) for is_present in LABELS]


def parse_rows(text):
    """Return the cells of each line, as in a Markdown table."""
    return [[cell.strip() for cell in line.strip(" |").split("|")] for line in text.splitlines()]


def test_format_tally_counts_errors_and_changes_by_label():
    header, *_, absent, present, total = parse_rows(demo.format_tally(QUESTIONS, BASE, STEERED))
    assert header == ["Object", "Questions", "Base errors", "Steered errors", "Fixed", "Broke"]
    assert absent == ["Absent", "5", "4", "1", "3", "0"]
    assert present == ["Present", "4", "1", "2", "1", "2"]
    assert total == ["All", "9", "5", "3", "4", "2"]


def test_format_sample_lists_first_questions_and_counts_onnx_disagreement():
    text = demo.format_sample(QUESTIONS, BASE, STEERED, [True, *STEERED[1:6]])
    rows = [row[2:] for row in parse_rows(text) if row[0] == "a.png"]
    assert len(rows) == 6
    assert rows[0] == ["no", "yes", "no", "yes", "fixed"]
    assert rows[3] == ["no", "yes", "yes", "yes"]
    assert rows[5] == ["yes", "yes", "no", "no", "broke"]
    assert text.endswith("on 5 of 6.")


def test_run_demo_asks_the_questions_of_the_check_and_reuses_its_base_answers(
    get_tiny_model, short_completions, tmp_path, monkeypatch, capsys
):
    generator_names = set()
    respond = TorchGenerator.respond

    def record_generator(generator, *arguments):
        generator_names.add(generator.name)
        return respond(generator, *arguments)

    monkeypatch.setattr(TorchGenerator, "respond", record_generator)
    demo.run_demo(get_tiny_model("llava"), tmp_path / "steered", sample_count=10, alpha=0.1)

    output = capsys.readouterr().out
    rows = parse_rows(output)
    assert output.startswith("Verdict:")
    assert "steered" in generator_names and "llava" not in generator_names
    printed_images = [row[0] for row in rows if row[0].startswith("mosaic-")]
    assert printed_images == [f"mosaic-000{index}" for index in (1, 3, 6) for _ in range(6)]
    assert "agrees with the steered model on 18 of 18" in output
    assert rows[-1][:2] == ["All", "24"]
