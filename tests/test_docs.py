"""The documentation: its examples on a tiny model, its option reference and its links."""

import csv
import inspect
import json
import re
import shlex
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import click
import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import cast_export
from cast_export.cli import command
from tests.helpers.files import write_json_lines
from tests.helpers.generation import SMOLVLM

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "adapters" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASE_FIXTURES = ROOT / "tests" / "stored" / "0.1.0"
RELEASE_EXAMPLES = RELEASE_FIXTURES / "examples"  # the code blocks of each page, at the page's path
RELEASE_PAGES = sorted(RELEASE_EXAMPLES.rglob("*.md"))
RUNNABLE_PAGES = ["README.md", *(f"docs/{n}.md" for n in ("data", "method", "families", "onnx", "python"))]
RESULTS_PAGE = "docs/results.md"
# CHANGELOG.md: `--alpha` is refused on a fitted plan, unless `--recipe paper` is added.
REFUSED_RELEASE_COMMAND = [
    *("fold", "exported/smolvlm-onnx", "exported/smolvlm/cast/plan.safetensors"),
    *("--alpha", "1", "--out", "exported/swapped"),
]


def read_code_blocks(page):
    """Return (language, code) for each shell or Python block."""
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def parse_commands(code):
    """Return the arguments of each `cast-export` or `-m cast_export` command."""
    lines = re.findall(r"(?:^cast-export|-m cast_export) (.*)", code.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def make_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def list_anchors(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [
        make_anchor(tokens[index + 1].content)
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def read_reference_keywords(command_name):
    """Return {flag: keyword} from the command's section of reference.md and the sections that it links to."""
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    _, *parts = re.split(r"^#+ (.*)\n", text, flags=re.MULTILINE)
    sections = dict(zip(map(make_anchor, parts[::2]), parts[1::2], strict=True))
    anchors = [command_name, *re.findall(r"\]\(#(\w+)\)", sections[command_name])]
    rows = re.findall(
        r"^\| (`--.*?) \| `(.*?)` \| \S.*? \| \S.* \|$", "".join(map(sections.get, anchors)), re.MULTILINE
    )
    return {flag: keyword for flags, keyword in rows for flag in re.findall(r"--[\w-]+", flags)}


@pytest.fixture
def model_directory(get_tiny_model, data_file, tmp_path, monkeypatch, short_completions):
    """A tiny model that passes the real check. The working directory gets the examples' input files."""
    shutil.copytree(data_file.parent, tmp_path, dirs_exist_ok=True)
    Image.open(tmp_path / "0.png").save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    # A random model has nothing to learn, and the check rejects its plan from the full built-in set.
    monkeypatch.setattr("cast_export.datasets.builtin.DEFAULT_SAMPLE_COUNT", 50)
    return str(get_tiny_model("idefics3"))


@pytest.fixture
def run_code_blocks(model_directory, cli):
    def run_blocks(blocks):
        namespace = {}
        for language, template in blocks:
            code = re.sub(rf"{SMOLVLM}|\bMODEL\b", model_directory, template)
            if language == "python":
                exec(code, namespace)
            for arguments in parse_commands(code):
                if arguments == REFUSED_RELEASE_COMMAND:
                    assert "--scale" in cli(*arguments, code=2).stderr
                    arguments += ["--recipe", "paper"]
                cli(*arguments)

    return run_blocks


@pytest.fixture
def judge_url():
    """A local chat-completions endpoint that gives every answer the rating 5."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Rating: 5"}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.mark.parametrize("name", RUNNABLE_PAGES)
def test_examples_with_real_check_succeed(name, run_code_blocks):
    blocks = read_code_blocks(ROOT / name)
    assert blocks
    assert REFUSED_RELEASE_COMMAND not in parse_commands("".join(code for _, code in blocks))
    run_code_blocks(blocks)


def test_example_check_on_oversteered_plan_fails(model_directory, cli):
    arguments = ["bake", model_directory, "--data", "photos.jsonl", "--json"]
    effect = json.loads(cli(*arguments, "--out", "default").stdout)["effect"]
    # The margin keeps the examples passing under another CPU's rounding.
    assert 0 < effect["drift"]["divergence"] < effect["drift"]["limit"] / 2
    result = json.loads(cli(*arguments, "--scale", 100, "--out", "oversteered", code=1).stdout)
    assert result["verdict"] == "worse"
    assert not Path("oversteered").exists()


def list_changed_release_pages():
    """Pages whose examples are unchanged since the release are covered by the tests of the current pages."""
    names = [page.relative_to(RELEASE_EXAMPLES).as_posix() for page in RELEASE_PAGES]
    names.remove(RESULTS_PAGE)  # it needs other input files, and has its own test
    return [n for n in names if read_code_blocks(RELEASE_EXAMPLES / n) != read_code_blocks(ROOT / n)]


@pytest.mark.parametrize("name", list_changed_release_pages())
def test_release_examples_changed_since_succeed(name, run_code_blocks):
    run_code_blocks(read_code_blocks(RELEASE_EXAMPLES / name))


def write_results_inputs():
    """Write the data files that docs/results.md names. The fit and test sets share no image."""
    rows = [json.loads(line) for line in Path("photos.jsonl").read_text().splitlines()]
    for directory in ("coco/images", "pope"):
        Path(directory).mkdir(parents=True)
    for row in rows:
        shutil.copy(row["image"], "coco/images")
    coco_rows = [row | {"image": f"images/{row['image']}"} for row in rows]
    for name, subset in (("fit", coco_rows[:8]), ("test", coco_rows[8:]), ("final", coco_rows[8:])):
        write_json_lines(Path(f"coco/{name}.jsonl"), subset)
    write_json_lines(Path("first-100-of-fit.jsonl"), rows[:8])
    questions = [
        {"image": row["image"], "text": f"Is there a {name} in the image?", "label": label}
        for row in rows[8:]
        for name, label in ((row["objects"][0], "yes"), ("giraffe", "no"))
    ]
    write_json_lines(Path("pope/test_adversarial.json"), questions)


@pytest.mark.parametrize("root", [ROOT, RELEASE_EXAMPLES], ids=["current", "release"])
def test_results_examples_on_tiny_model_succeed(root, run_code_blocks):
    write_results_inputs()
    blocks = read_code_blocks(root / RESULTS_PAGE)
    commands = [arguments for _, code in blocks for arguments in parse_commands(code)]
    calibrate_lines, eval_lines = (
        "".join(f"cast-export {shlex.join(arguments)}\n" for arguments in commands if arguments[0] == name)
        for name in ("calibrate", "eval")
    )
    assert calibrate_lines
    assert eval_lines
    imports = "import numpy\nfrom cast_export import Plan\n"
    run_code_blocks(
        [("sh", calibrate_lines), ("python", imports + dict(blocks).get("python", "")), ("sh", eval_lines)]
    )
    assert set(cast_export.Plan.load("paper.safetensors").strengths.flat) == {0, 1.5}


def test_results_example_on_release_plan_writes_baseline_plans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASE_FIXTURES / "fitted" / "cast" / "plan.safetensors", "fitted.safetensors")
    exec(
        dict(read_code_blocks(RELEASE_EXAMPLES / RESULTS_PAGE))["python"],
        {"Plan": cast_export.Plan, "numpy": np},
    )
    paper, shuffled = (cast_export.Plan.load(f"{name}.safetensors") for name in ("paper", "random"))
    assert set(paper.strengths.flat) == {0, 1.5}
    assert sorted(shuffled.strengths.flat) == sorted(paper.strengths.flat)


def fill_marking_sheets():
    with Path("exported/run/marking/sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert {row[2] for row in rows} == {"'=1+1"}
    for name, mark in (("first", "Yes"), ("second", "no"), ("third", "y")):
        with Path(f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=";").writerows([header, *([*row[:-1], mark] for row in rows)])


def test_evaluation_examples_on_tiny_model_print_scores(model_directory, cli, judge_url):
    options = ["--data", "photos.jsonl", "--top-k", 6, "--no-check", "--out", "exported/steered"]
    cli("bake", model_directory, *options)
    for directory in ("val2014", "images"):
        Path(directory).mkdir()
        shutil.copy("photo.jpg", directory)
    row = {"image": "photo.jpg", "question": "Is there a cat in the image?"}
    write_json_lines(Path("coco_pope_adversarial.json"), [row | {"label": "yes"}])
    write_json_lines(Path("response_template.json"), [row | {"gt_answer": "Yes.", "question_type": "other"}])
    write_json_lines(Path("questions.jsonl"), [row | {"question": "=1+1"}])

    placeholders = {"BASE": model_directory, "MODEL": model_directory}
    outputs = {}
    for _, code in read_code_blocks(ROOT / "docs" / "evaluation.md"):
        for arguments in parse_commands(re.sub(r"http://\S+", judge_url, code)):
            if "--marks" in arguments:
                fill_marking_sheets()
            if arguments[0] == "eval":
                arguments += ["--max-new-tokens", "4"]
            result = cli(*(placeholders.get(argument, argument) for argument in arguments))
            outputs[" ".join(arguments[:2])] = result.stdout
    assert outputs["eval pope"].startswith(outputs["score pope"])
    assert re.search(r"Score, 0 to 6 ↑ +\| +5\.00", outputs["eval mmhal"])
    assert re.search(r"Hallucination rate ↓ +\| +66\.7", outputs["score mhumaneval"])


def test_example_commands_in_current_and_release_pages_use_existing_flags():
    assert RELEASE_PAGES
    for page in (*PAGES, *RELEASE_PAGES):
        for _, code in read_code_blocks(page):
            for name, *arguments in parse_commands(code):
                flags = {flag for option in command.commands[name].params for flag in option.opts}
                assert {argument for argument in arguments if argument.startswith("--")} <= flags, page


@pytest.mark.parametrize("name", command.commands)
def test_reference_for_each_command_lists_every_option_with_its_keyword(name):
    expected = {
        flag: re.sub("^(judge_|(?=url$))", "Judge.", option.name).replace("standard_ops", "fused")
        for option in command.commands[name].params
        if isinstance(option, click.Option) and option.name != "as_json"
        for flag in (*option.opts, *option.secondary_opts)
    }
    keywords = read_reference_keywords(name)
    assert {flag: keywords.get(flag) for flag in expected} == expected


def test_public_functions_when_inspected_have_parameters():
    functions = list(filter(inspect.isfunction, (getattr(cast_export, name) for name in cast_export.__all__)))
    assert cast_export.bake in functions
    assert all(inspect.signature(function).parameters for function in functions)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_in_page_resolve_to_file_and_heading(page):
    assert find_broken_links(page) == []


def test_link_check_on_missing_file_or_heading_reports_it(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# It's here\n[a](#its-here) [b](page.md#absent) [c](absent.md)\n```sh\n# absent\n```\n")
    assert find_broken_links(page) == ["page.md#absent", "absent.md"]
