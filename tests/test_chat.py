"""Conversations, stop tokens and the repetition penalty on both back ends, against stock transformers."""

import base64
import copy
import io
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, RepetitionPenaltyLogitsProcessor

from cast_export import generate, load
from cast_export.datasets.chat_messages import make_user_message, read_conversation
from cast_export.datasets.images import ImageFile
from cast_export.dialogue import Decoding, Request
from cast_export.errors import InputError
from cast_export.evaluation.variants import create_variants
from cast_export.generation.chat import encode_conversation
from cast_export.generation.decoding import apply_repetition_penalty
from cast_export.inference.generation import generate_completions, stream_tokens
from cast_export.onnx.runtime import OnnxModel
from cast_export.options import RuntimeOptions, SourceOptions
from tests.helpers.exports import FAMILIES, export_checkpoint, fold_checkpoint, make_random_image
from tests.helpers.folding import edit_json, load_with_transformers
from tests.helpers.generation import PROMPTS, generate_with_transformers
from tests.helpers.tiny_models import TINY_FAMILIES, make_chat_template
from tests.test_onnx_runtime import run_without_torch

IMAGES = [make_random_image(*size) for size in ((90, 40), (33, 77), (48, 48))]
DECODING = Decoding(max_new_tokens=10)


@pytest.fixture(scope="module")
def get_directories(get_tiny_model, tmp_path_factory):
    @cache
    def write_directories(name):
        root = tmp_path_factory.mktemp("chat")
        baked = fold_checkpoint(get_tiny_model(name), root / "baked")
        return baked, export_checkpoint(baked, root / "onnx")

    return write_directories


@pytest.fixture
def directories(get_directories, tmp_path):
    """Copies of tiny LLaVA's checkpoint and export."""
    return [shutil.copytree(directory, tmp_path / directory.name) for directory in get_directories("llava")]


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("images") / "image.png" for _ in IMAGES]
    for image, path in zip(IMAGES, paths, strict=True):
        image.save(path)
    return paths


def make_messages(images):
    return [
        {"role": "system", "content": "Be brief."},
        make_user_message("What differs?", images[:2]),
        {"role": "assistant", "content": "The width."},
        make_user_message("And this one?", images[2:]),
    ]


def generate_stock_tokens(directory, messages, max_new_tokens=DECODING.max_new_tokens):
    inputs = AutoProcessor.from_pretrained(directory).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = load_with_transformers(directory).generate(**inputs, max_new_tokens=max_new_tokens)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def generate_on_both_back_ends(directories, messages, decoding=DECODING):
    checkpoint, export = directories
    tokens = list(stream_tokens(load(checkpoint), read_conversation(messages), decoding))
    assert list(OnnxModel(export).stream_chat_tokens(messages, decoding)) == tokens
    return tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_onnx_chat_equals_transformers(name, get_directories, image_paths):
    checkpoint, export = get_directories(name)
    model = OnnxModel(export)
    for images, sources in ((IMAGES, [image_paths[0], image_paths[1].read_bytes(), IMAGES[2]]), ([], [])):
        tokens = list(model.stream_chat_tokens(make_messages(sources), DECODING))
        assert tokens == generate_stock_tokens(checkpoint, make_messages(images))


@pytest.mark.parametrize("name", FAMILIES)
def test_onnx_chat_with_extreme_image_answers_or_names_it(name, get_directories):
    model = OnnxModel(get_directories(name)[1])
    for size in ((20000, 2), (1, 900), (1, 1)):
        try:
            messages = [make_user_message("Hi", [Image.new("RGB", size)])]
            assert len(list(model.stream_chat_tokens(messages, Decoding(1)))) == 1
        except InputError as error:
            assert f"messages[0]['content'][0] ({size[0]}×{size[1]} pixels)" in str(error)


@pytest.mark.parametrize("name", [name for name in TINY_FAMILIES if "paligemma" not in name])
def test_torch_chat_equals_transformers(name, get_tiny_model):
    model = load(get_tiny_model(name))
    for messages in (make_messages(IMAGES), make_messages([])):
        tokens = list(stream_tokens(model, read_conversation(messages), DECODING))
        assert tokens == generate_stock_tokens(get_tiny_model(name), messages)

    control_text = f"Explain {model.processor.image_token} and </s>."
    plain_ids, control_ids = (
        model.encode_conversation(read_conversation([make_user_message(text, IMAGES[:2])])).sequences[0][
            "input_ids"
        ]
        for text in ("Explain.", control_text)
    )
    special_ids = list(model.processor.tokenizer.added_tokens_decoder)
    assert np.isin(control_ids, special_ids).sum() == np.isin(plain_ids, special_ids).sum()
    assert control_text in model.processor.decode(control_ids)


def test_chat_with_prompt_template_takes_one_turn(get_tiny_model, image_paths):
    model = load(get_tiny_model("paligemma"))
    for image in (ImageFile(image_paths[0]), None):
        conversation = read_conversation([make_user_message("Hi", [image] if image else [])])
        expected, _ = generate_with_transformers(model, image, "Hi", DECODING.max_new_tokens)
        assert list(stream_tokens(model, conversation, DECODING)) == expected
    with pytest.raises(InputError, match="one user message"):
        model.encode_conversation(read_conversation(make_messages([])))


def test_chat_without_torch_equals_chat_with_torch(get_directories, tmp_path):
    code = (
        "import json\nfrom cast_export.onnx.runtime import OnnxModel\n"
        "for directory in sys.argv[2:]:\n"
        "    print(json.dumps(OnnxModel(directory).chat(json.loads(sys.argv[1]))[:8]))\n"
    )
    make_random_image(32, 32).save(path := tmp_path / "square.png")
    messages = make_messages([str(path)] * 3)
    exports = [get_directories(name)[1] for name in ("llava", "qwen3_vl")]
    output = run_without_torch(code, json.dumps(messages), *exports, cwd=tmp_path)
    assert output.splitlines() == [json.dumps(OnnxModel(export).chat(messages)[:8]) for export in exports]


def test_read_conversation_gives_same_pixels_for_every_image_form(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    image = IMAGES[0].convert("RGBA")
    image.putalpha(128)
    image.save(path := tmp_path / "rotated.png", exif=exif)
    encoded = base64.b64encode(path.read_bytes()).decode()
    parts = [
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image", "image": path.read_bytes()},
        {"type": "image", "image": Image.open(io.BytesIO(path.read_bytes()))},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}},
    ]
    messages = [{"role": "user", "content": parts}]
    original = copy.deepcopy(messages)
    images = [source.open() for source in read_conversation(messages).images]
    assert {(image.size, image.tobytes()) for image in images} == {((40, 90), images[0].tobytes())}
    assert [list(part) for part in parts] == [list(part) for part in original[0]["content"]]


@pytest.mark.parametrize(
    ("messages", "pattern"),
    [
        ([], "at least one message"),
        ("Hi", "at least one message"),
        ([{"role": "human", "content": "Hi"}], r"messages\[0\].*`role`"),
        ([{"role": "user"}], "needs a `content`"),
        ([{"role": "assistant", "content": "Hi"}], "End `messages` with a user message"),
        ([{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}], "is neither"),
        ([{"role": "user", "content": [{"type": "image"}]}], "holds 0 images"),
        ([{"role": "user", "content": [{"type": "image", "base64": "a"}]}], "not valid base64"),
        ([make_user_message("Hi", ["https://example.invalid/a.png"])], "not downloaded"),
        ([make_user_message("Hi", ["absent.png"])], "absent.png"),
        ([make_user_message("Hi", [3])], "has the type int"),
        ([make_user_message("Hi", [IMAGES[0], b"text"])], r"\['content'\]\[1\] is not an image"),
    ],
)
def test_read_conversation_with_invalid_messages_raises(messages, pattern):
    with pytest.raises(InputError, match=pattern):
        [image.open() for image in read_conversation(messages).images]


def test_chat_never_drops_message_parts(get_tiny_model):
    prompt_encoder = load(get_tiny_model("llava")).prompt_encoder

    def encode_text(template):
        prompt_encoder.processor.chat_template = template
        encoding = encode_conversation(prompt_encoder, read_conversation(make_messages(IMAGES)))
        return prompt_encoder.tokenizer.decode(encoding.tokens["input_ids"])

    template = make_chat_template("<image>")
    assert encode_text(template.replace("{{ message['content'] }}", "")) == encode_text(template)
    with pytest.raises(InputError, match=r"omits the text in messages\[0\], whose role is system"):
        encode_text(template.replace("in messages", "in messages if message.role != 'system'"))
    with pytest.raises(InputError, match=r"omits the image in messages\[1\]"):
        encode_text(make_chat_template(""))
    with pytest.raises(InputError, match="No system role"):
        encode_text("{{ raise_exception('No system role') }}")


@pytest.mark.parametrize(
    ("name", "config_name"),
    [
        ("qwen2_5_vl", "Qwen2.5-VL-7B-Instruct"),
        ("qwen3_vl", "Qwen3-VL"),
        ("gemma3", "gemma-3"),
        ("llava", "llava-1.5-7b-hf"),
    ],
)
def test_chat_with_published_template_equals_transformers(
    name, config_name, get_tiny_model, shared_data, tmp_path
):
    directory = shutil.copytree(get_tiny_model(name), tmp_path / name)
    (directory / "chat_template.jinja").unlink()
    shutil.copy(shared_data / "configs" / config_name / "chat_template.json", directory)
    messages = make_messages(IMAGES)
    tokens = list(stream_tokens(load(directory), read_conversation(messages), DECODING))
    if name == "llava":  # its template drops a string `content`
        for message in messages[::2]:
            message["content"] = [{"type": "text", "text": message["content"]}]
    assert tokens == generate_stock_tokens(directory, messages)


@pytest.mark.parametrize("back_end_index", [0, 1])
def test_generate_command_uses_system_and_every_image(back_end_index, get_directories, image_paths, cli):
    directories = get_directories("llava")
    messages = [{"role": "system", "content": "Be brief."}, make_user_message("Hi", IMAGES[:2])]
    expected = OnnxModel(directories[1]).chat(messages, DECODING)
    arguments = ["generate", directories[back_end_index], "--prompt", "Hi", "--max-new-tokens", 10, "--json"]
    images = ["--image", image_paths[0], "--image", image_paths[1]]
    assert json.loads(cli(*arguments, *images, "--system", "Be brief.").stdout) == {"text": expected}
    assert generate(directories[back_end_index], messages, max_new_tokens=10) == expected
    assert generate(directories[back_end_index], "Hi", image_paths[1], max_new_tokens=10) != expected


def test_generate_with_compare_runs_base_with_plan_args(get_tiny_model, baked, image_paths, cli, tmp_path):
    base, processor_args = get_tiny_model("llava"), {"do_normalize": False, "do_rescale": False}
    plan = baked.plan.with_metadata(processor_args=processor_args)
    checkpoint = fold_checkpoint(base, tmp_path / "baked", plan)
    arguments = {"prompt": "Hi", "image": image_paths[:2], "system": "Be brief.", "max_new_tokens": 16}
    expected = {
        "base": generate(base, **arguments, processor_args=processor_args),
        "steered": generate(checkpoint, **arguments),
    }
    assert expected["base"] != generate(base, **arguments)
    for directory in (checkpoint, export_checkpoint(checkpoint, tmp_path / "onnx")):
        assert generate(directory, **arguments, compare=True) == expected
    command = ["generate", checkpoint, "--compare", "--max-new-tokens", 4]
    assert list(json.loads(cli(*command, "--json").stdout)) == ["text", "base", "steered"]
    assert "\n\nSteered:\n" in cli(*command).stdout
    assert "already steered" in cli(*command, "--base", checkpoint, code=2).stderr
    assert "--compare needs a steered model" in cli("generate", base, "--compare", code=2).stderr


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_repetition_penalty_equals_transformers_processor(convert):
    logits = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)
    token_ids = [[0, 1, 1, 9], [2, 3, 4, 5]]
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor(token_ids), torch.tensor(logits))
    original = convert(logits)
    np.testing.assert_array_equal(
        apply_repetition_penalty(original, list(map(set, token_ids)), 1.3), expected
    )
    np.testing.assert_array_equal(original, logits)


def test_repetition_penalty_changes_tokens_and_cache_keys(directories, image_paths):
    def compute_keys():
        return {
            variant.key for variant in create_variants(directories, [], [], SourceOptions(), RuntimeOptions())
        }

    messages, decoding = make_messages(IMAGES), Decoding(30)
    unpenalized, keys = generate_on_both_back_ends(directories, messages, decoding), compute_keys()
    for directory in directories:
        edit_json(
            directory / "generation_config.json",
            lambda config: config.update(repetition_penalty=1.5, eos_token_id=list(range(2, 384, 9))),
        )
    tokens = generate_on_both_back_ends(directories, messages, decoding)
    assert tokens == generate_stock_tokens(directories[0], messages, 30) != unpenalized[: len(tokens)]

    model, requests = load(directories[0]), [Request(ImageFile(path), PROMPTS) for path in image_paths]
    expected = [
        tuple(generate_with_transformers(model, request.image, prompt, 30)[0])
        for request in requests
        for prompt in PROMPTS
    ]
    assert len(set(map(len, expected))) > 1  # rows are filtered in the course of decoding
    for results in (
        generate_completions(model, requests, decoding),
        OnnxModel(directories[1]).respond(requests, decoding),
    ):
        assert [completion.tokens for completions in results for completion in completions] == expected

    for directory in directories:
        edit_json(directory / "generation_config.json", lambda config: config.update(eos_token_id=2))
    assert not keys & compute_keys()


@pytest.mark.parametrize("location", ["generation", "text_config", "top_level", "no_field", "tokenizer"])
def test_both_back_ends_stop_at_eos_token(location, directories):
    messages = make_messages(IMAGES)
    tokens = generate_on_both_back_ends(directories, messages)
    eos_id = next(token for token in tokens[1:] if token < 259 and token != tokens[0])
    eos_text = AutoProcessor.from_pretrained(directories[0]).tokenizer.convert_ids_to_tokens(eos_id)
    for directory in directories:
        generation_path, config_path = directory / "generation_config.json", directory / "config.json"
        if location == "generation":
            edit_json(generation_path, lambda config: config.update(eos_token_id=[2, eos_id]))
        elif location == "tokenizer":
            edit_json(directory / "tokenizer_config.json", lambda config: config.update(eos_token=eos_text))
        elif location == "top_level":
            generation_path.unlink()
            edit_json(config_path, lambda config: config.update(eos_token_id=eos_id))
        else:
            generation_path.write_text("{}") if location == "no_field" else generation_path.unlink()
            edit_json(config_path, lambda config: config["text_config"].update(eos_token_id=[eos_id]))
    assert generate_on_both_back_ends(directories, messages) == tokens[: tokens.index(eos_id) + 1]


def test_end_of_turn_of_chat_template_is_stop_token(directories):
    for directory in directories:
        template = make_chat_template("<image>").replace("{{ '\n' }}", "<pad>\n")
        (directory / "chat_template.jinja").write_text(template)
    assert load(directories[0]).generation_settings.eos_token_ids == {0, 2}
    assert OnnxModel(directories[1]).eos_token_ids == {0, 2}


@pytest.mark.parametrize("penalty", [0, float("inf"), "1.05"])
def test_invalid_repetition_penalty_raises(penalty, directories):
    edit_json(
        directories[1] / "generation_config.json", lambda config: config.update(repetition_penalty=penalty)
    )
    with pytest.raises(InputError, match=f"`repetition_penalty` of {penalty!r}"):
        OnnxModel(directories[1])
