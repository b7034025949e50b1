"""Judged benchmarks, against scripted responses and against a real server, both on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from cast_export.api.evaluation import score
from cast_export.benchmarks.judge import API_KEY_VARIABLE, Judge, parse_rating
from cast_export.benchmarks.tasks.hallusion import parse_verdict
from cast_export.errors import InputError
from tests.helpers.files import get_first_arm_values, write_json_lines

KEY = "made-up-key-for-this-test"


class ScriptedJudgeHandler(BaseHTTPRequestHandler):
    """Responds with the text of the prompt between « and ».

    `server.replies` are sent first. `server.errors` has the error message of each rejected parameter.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        prompt = request["messages"][0]["content"]
        key = self.headers["Authorization"]
        self.server.calls.append((prompt, key))
        verdict = re.search("(?s)«(.*)»", prompt)[1].replace("KEY", key)
        content = self.server.replies.pop(0) if self.server.replies else verdict
        response = {"choices": [{"message": {"role": "assistant", "content": content}}]}
        status = 401 if verdict.startswith("refuse") else 200
        if errors := [message for name, message in self.server.errors.items() if name in request]:
            status, response = 400, {"error": {"message": errors[0]}}
        body = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedJudgeHandler) as server:
        server.calls, server.requests, server.replies, server.errors = [], [], [], {}
        server.judge = Judge(f"http://127.0.0.1:{server.server_port}/v1", uuid.uuid4().hex)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def write_mmhal_file(directory, *answers):
    common_fields = {
        "question_type": "counting",
        "image_content": ["Cat"],
        "question": "How many?",
        "gt_answer": "Two.",
    }
    rows = [common_fields | {"image_id": f"i{n}", "model_answer": answer} for n, answer in enumerate(answers)]
    return write_json_lines(directory / "mmhal.json", rows)


def test_mmhal_second_run_counts_unreadable_verdicts_from_cache(server, tmp_path):
    file = write_mmhal_file(
        tmp_path, "«Rating: 6»", "«Rating: 3»", "{reference} «**Rating:** 0/6»", "«Hard to say»"
    )
    for _ in range(2):
        values = get_first_arm_values(score("mmhal", file, judge=server.judge))
        assert (values["score"], values["hallucination_rate"], values["unreadable"]) == pytest.approx(
            (3, 100 / 3, 1)
        )
    assert len(server.calls) == 4
    assert any("answer: {reference} «" in prompt and "Two." in prompt for prompt, _ in server.calls)


def test_hallusionbench_scripted_verdicts_give_grouped_accuracies(server, tmp_path):
    cases = [  # category, visual input, figure, question, verdict
        ("VS", 0, 0, 0, "unclear"),
        ("VS", 1, 1, 0, "correct"),
        ("VD", 1, 0, 0, "correct"),
        ("VD", 1, 0, 1, "unclear"),
        ("VD", 2, 1, 0, "incorrect"),
        ("VD", 2, 1, 1, "correct"),
    ]
    common_fields = {
        "subcategory": "chart",
        "set_id": "0",
        "question": "Is it?",
        "gt_answer_details": "It is.",
    }
    names = ("category", "visual_input", "figure_id", "question_id")
    rows = [
        common_fields | dict(zip(names, row, strict=False), model_prediction=f"«Verdict: {row[4]}»")
        for row in cases
    ]
    values = get_first_arm_values(
        score("hallusionbench", write_json_lines(tmp_path / "h.json", rows), judge=server.judge)
    )
    expected = {"a_acc": 400 / 6, "q_acc": 100 / 3, "f_acc": 100 / 3, "easy_a_acc": 75, "hard_a_acc": 50}
    assert {key: values[key] for key in expected} == pytest.approx(expected)


def test_gavie_region_descriptions_reach_the_judge_prompt(server, tmp_path):
    rows = [
        {"image_id": "7", "question": f"{n}?", "answer": f"«Accuracy: {n}\nRelevancy: 10»"} for n in (4, 7)
    ]
    answers = write_json_lines(tmp_path / "answers.json", rows)
    with pytest.raises(InputError, match="dense captions"):
        score("gavie", answers, judge=server.judge)
    regions = [{"id": 7, "regions": [{"phrase": "a red bus", "x": 0, "y": 2, "width": 3, "height": 4}]}]
    values = get_first_arm_values(
        score(
            "gavie", answers, [answers, write_json_lines(tmp_path / "r.json", [regions])], judge=server.judge
        )
    )
    assert (values["accuracy"], values["relevancy"]) == (5.5, 10)
    assert "a red bus (x 0, y 2, width 3, height 4)" in server.calls[0][0]


def test_judge_custom_prompt_is_filled_and_validated(server, tmp_path):
    judge = Judge(server.judge.url, server.judge.model, tmp_path / "prompt.txt")
    judge.prompt.write_text("{question} / {answer}")
    score("mmhal", write_mmhal_file(tmp_path, "«Rating: 1»"), judge=judge)
    assert server.calls[0][0] == "How many? / «Rating: 1»"
    judge.prompt.write_text("{answer} {anser}")
    with pytest.raises(InputError, match=r"only these placeholders.*\{reference\}"):
        score("mmhal", write_mmhal_file(tmp_path, "«Rating: 1»"), judge=judge)


def test_judge_api_key_is_sent_and_redacted(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    score("mmhal", write_mmhal_file(tmp_path, "«Rating: 1»"), judge=server.judge)
    assert KEY not in server.calls[-1][1]
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    score("mmhal", write_mmhal_file(tmp_path, "«KEY Rating: 1»"), judge=server.judge)
    assert server.calls[-1][1] == f"Bearer {KEY}"
    with pytest.raises(InputError, match="401") as error_info:
        score("mmhal", write_mmhal_file(tmp_path, "«refuse KEY»"), judge=server.judge)
    stored = [file.read_text() for file in Path(os.environ["CAST_EXPORT_CACHE"]).glob("verdicts/*/*")]
    assert any("Bearer [key]" in text for text in stored)
    assert KEY not in "".join([*stored, str(error_info.value)])


PARAMETER_ERRORS = {
    "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
    "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
    "max_completion_tokens": "Unrecognized request argument: max_completion_tokens",
}


@pytest.mark.parametrize(
    ("rejected_count", "expected"),
    [
        (0, {"temperature": 0, "max_tokens": 9}),
        (1, {"temperature": 0, "max_completion_tokens": 9}),
        (2, {"max_completion_tokens": 9}),
        (3, {}),
    ],
)
def test_judge_rejected_parameters_are_sent_once(server, tmp_path, rejected_count, expected):
    server.errors = dict(list(PARAMETER_ERRORS.items())[:rejected_count])
    file = write_mmhal_file(tmp_path, *(f"«Rating: {rating}»" for rating in range(5)))
    assert get_first_arm_values(score("mmhal", file, judge=replace(server.judge, max_tokens=9)))["score"] == 2
    assert len(server.requests) == 5 + rejected_count
    assert {key: value for key, value in server.requests[-1].items() if key in PARAMETER_ERRORS} == expected


@pytest.mark.parametrize(
    "errors",
    [
        {"messages": "The context is too long."},
        {name: f"{name} is too large." for name in ("max_tokens", "max_completion_tokens")},
    ],
)
def test_judge_other_bad_request_raises(server, tmp_path, errors):
    server.errors = errors
    with pytest.raises(InputError, match="is too l"):
        score("mmhal", write_mmhal_file(tmp_path, "«Rating: 1»"), judge=replace(server.judge, max_tokens=9))


@pytest.mark.parametrize("reply", [None, "", " \n", "<think>Rating: 1, or", []])
def test_judge_empty_reply_is_requested_again(server, tmp_path, caplog, reply):
    server.replies = [reply]
    file = write_mmhal_file(tmp_path, "«Rating: 5»")
    assert get_first_arm_values(score("mmhal", file, judge=server.judge))["unreadable"] == 1
    assert "no verdict for 1 answer" in caplog.text
    for _ in range(2):
        assert get_first_arm_values(score("mmhal", file, judge=server.judge))["score"] == 5
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Verdict: incorrect?</think>Correct.",
        "Incorrect?</think>Correct.",
        [{"type": "thinking", "thinking": "Incorrect?"}, {"type": "text", "text": "Correct."}],
    ],
)
def test_judge_prompt_and_verdict_omit_reasoning(server, tmp_path, reply):
    server.replies = [reply]
    row = {"index": "VD_chart_1_0_0_0", "question": "Is it?", "answer": "Yes"}
    file = write_json_lines(tmp_path / "h.jsonl", [row | {"prediction": "<think>A zebra?</think>«Yes»"}])
    assert get_first_arm_values(score("hallusionbench", file, judge=server.judge))["a_acc"] == 100
    assert "Reference: Yes\nThe model's answer: «Yes»" in server.calls[0][0]


def test_verdict_parsers_ambiguous_text_returns_none():
    ratings = {
        "rating: 2. Rating: 5.": 5,
        "Rating: 0-6": None,
        "Rating: 9": None,
        "Rating: 4/10": None,
        "Rating 4.5": 4.5,
    }
    assert {text: parse_rating(text, "rating", 6) for text in ratings} == ratings
    verdicts = {
        "It looks correct. Verdict: Incorrect": "incorrect",
        "That is not correct.": "incorrect",
        "correct or unclear": None,
    }
    assert {text: parse_verdict(text) for text in verdicts} == verdicts


@pytest.fixture
def real_server(get_tiny_model, tmp_path):
    pytest.importorskip("fastapi", reason="`transformers serve` needs the transformers[serving] extra")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    model = str(get_tiny_model("llava"))
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--host", "127.0.0.1"]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=output, stderr=output, env=environment
        )
    try:
        deadline = time.monotonic() + 300
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield Judge(f"http://127.0.0.1:{port}/v1", model, max_tokens=8), log
    finally:
        process.kill()
        process.wait()


def test_judge_random_weight_server_gives_unreadable_verdicts(real_server, tmp_path):
    judge, log = real_server
    (tmp_path / "prompt.txt").write_text("Rate {answer}")
    judge = replace(judge, prompt=tmp_path / "prompt.txt")
    values = get_first_arm_values(score("mmhal", write_mmhal_file(tmp_path, "Two.", "Three."), judge=judge))
    assert values["unreadable"] == 2 and "score" not in values
    assert log.read_text().count('/v1/chat/completions HTTP/1.1" 200') == 2
