"""An output directory gets uploaded, so it holds no path from the machine that wrote it."""

import json

import pytest
from transformers import AutoProcessor

from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.auxiliary_files import scrub_local_paths
from tests.helpers.folding import assert_equals_hooks, edit_json, fold_random_plan
from tests.helpers.tiny_models import build_tiny_model, make_random_plan


@pytest.mark.parametrize(
    "path",
    [
        *("/home/alice/clip", "/mnt/alice b/run (2)/clip/", "~/alice/clip", "~alice/clip", "./alice/clip"),
        *("../alice/clip", r"..\alice\clip", r"C:\Users\alice\clip", "d:/alice/clip", r"\\alice\c$\clip"),
        *(r"\\?\C:\alice\clip", "file:///home/alice/clip", "//alice/share/clip", "/数据/alice/clip"),
        "/mnt/alice/{00..99}/*/clip",
    ],
)
def test_scrub_local_path_keeps_last_component(path):
    assert scrub_local_paths({path: [{"tower": path}]}) == {"clip": [{"tower": "clip"}]}


@pytest.mark.parametrize(
    "text",
    [
        *("openai/clip-vit", "https://example.com/home/a/b", "s3://a/b", "/", "//", "./", "../../", "/think"),
        *("/think /no_think", "</s>", r"\s+\d", r"\\d+\\s*", r"/\d+/g", "/a|b/g", "{{ ' /home/a/b' }}"),
    ],
)
def test_scrub_other_text_is_unchanged(text):
    assert scrub_local_paths({text: [text]}) == {text: [text]}


def test_scrub_home_paths_and_equal_keys_are_replaced():
    content = {"/a/x": "/home/alice/", "/b/x": "train --data=/home/alice/a.json -v", "x": r"C:\Users\alice"}
    assert scrub_local_paths(content) == {"x-2": "local", "x-3": "train --data=a.json -v", "x": "local"}


def test_fold_source_with_local_paths_writes_none(tmp_path):
    base, baked = build_tiny_model("llava", tmp_path / "base"), tmp_path / "baked"
    template = (base / "chat_template.jinja").read_text()
    (base / "qformer_tokenizer").mkdir()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (base / "special_tokens_map.json").write_text("{}")
    (base / "qformer_tokenizer/tokenizer_config.json").write_text('{"vocab_file": "/home/alice/vocab.txt"}')
    for path in base.rglob("*.json"):
        if path.name != "tokenizer.json" and "index" not in path.name:
            edit_json(path, lambda content: content.update(origin_token_path="/home/alice/clip"))
    (base / "added_tokens.json").write_text('{"/tool/call": 5}')
    edit_json(base / "generation_config.json", lambda content: content.update(marker="/tool/call"))
    (base / "README.md").write_text("---\nlicense: other\nlicense_link: /home/alice/LICENSE\n---\n")
    plan = make_random_plan(identify_family(resolve_model_source(base))).with_metadata(
        processor_args={"name_or_path": "/home/alice/x"}
    )

    family, plan, summary = fold_random_plan(base, baked, plan)

    assert [path.name for path in baked.rglob("*.json") if "alice" in path.read_text()] == []
    assert summary["licence"]["license_link"] == "LICENSE"
    assert "vocab_file" not in (baked / "qformer_tokenizer/tokenizer_config.json").read_text()
    assert json.loads((baked / "generation_config.json").read_text())["marker"] == "/tool/call"
    assert AutoProcessor.from_pretrained(baked).chat_template == template
    assert_equals_hooks(base, baked, family, plan)
