"""Reasoning templates, incomplete tokenizers, processor arguments and images that a processor rejects."""

import shutil

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor

from cast_export import calibrate, generate, load
from cast_export.architectures import identify_family
from cast_export.architectures.source import resolve_model_source
from cast_export.checkpoints.chat_template import list_template_variables, save_template_args
from cast_export.datasets.images import ImageFile
from cast_export.dialogue import Decoding, Request
from cast_export.errors import InputError
from cast_export.evaluation.variants import create_variants
from cast_export.generation.processors import load_processor
from cast_export.generation.prompts import PromptEncoder
from cast_export.generation.reasoning import require_closed_reasoning
from cast_export.inference.generation import generate_completions
from cast_export.options import RuntimeOptions, SourceOptions
from tests.helpers.exports import make_random_image
from tests.helpers.folding import edit_json
from tests.helpers.tiny_models import TINY_FAMILIES, make_random_plan

THINKING_SUFFIX = "<think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
USER_MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def copy_model(get_tiny_model, tmp_path):
    def copy_with_suffix(name, suffix=""):
        directory = shutil.copytree(get_tiny_model(name), tmp_path / name)
        template = directory / "chat_template.jinja"
        template.write_text(template.read_text().replace("assistant:", f"assistant:{suffix}"))
        return directory

    return copy_with_suffix


def make_encoder(directory, **processor_args):
    return PromptEncoder(load_processor(resolve_model_source(directory), processor_args))


def test_thinking_is_off_unless_set(copy_model):
    directory = copy_model("smolvlm", THINKING_SUFFIX)
    assert make_encoder(directory).render_messages(USER_MESSAGES) == "<s>user: Hi\nassistant:<think></think>"
    thinking = make_encoder(directory, enable_thinking=True)
    assert thinking.render_messages(USER_MESSAGES) == "<s>user: Hi\nassistant:<think>"


def test_open_reasoning_block_is_refused_except_by_generate(copy_model, data_file):
    directory = copy_model("llava", "<think>")
    with pytest.raises(InputError, match="ends inside a reasoning block"):
        calibrate(directory, data_file, top_k=4, check=False)
    assert generate(directory, "Hi", max_new_tokens=4)


def test_reasoning_tag_in_user_text_is_accepted(get_tiny_model):
    model = load(get_tiny_model("llava"))
    ((completion,),) = generate_completions(model, [Request(None, ("What is <think>",))], Decoding(1))
    assert len(completion.tokens) == 1


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("<thinking>", "</thinking>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<seed:think>", "</seed:think>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel>thought", "<channel|>"),
    ],
)
def test_require_closed_reasoning_recognizes_tag_styles(opening, closing):
    require_closed_reasoning(f"assistant\n{opening}\n{closing}\n")
    with pytest.raises(InputError, match="reasoning block"):
        require_closed_reasoning(f"{opening}{closing}assistant\n{opening}\nOkay,")


@pytest.mark.parametrize("value", ['it\'s "%}" {{ 1 }} \\ é\n', None, 2.5, ["a", {"b": True}]])
def test_saved_template_args_apply_until_overridden(value, copy_model):
    directory = copy_model("llava", "{{ style }}" + THINKING_SUFFIX)
    arguments = {"style": value, "enable_thinking": True}
    expected = f"<s>user: Hi\nassistant:{value}<think>"
    assert make_encoder(directory, **arguments).render_messages(USER_MESSAGES) == expected

    save_template_args(directory, AutoProcessor.from_pretrained(directory), arguments)
    stock_encoder = PromptEncoder(AutoProcessor.from_pretrained(directory))
    for encoder in (stock_encoder, make_encoder(directory)):
        assert encoder.render_messages(USER_MESSAGES) == expected
    overridden = make_encoder(directory, style="x", enable_thinking=False)
    assert overridden.render_messages(USER_MESSAGES).endswith("assistant:x<think></think>")


def test_template_args_change_cache_key(copy_model):
    directory = copy_model("llava", "{{ style }}")
    assert load(directory, processor_args={"style": "a"}).key != load(directory).key


def test_list_template_variables_omits_local_and_reserved_names():
    template = "{% for m in messages %}{% generation %}{{ m }}{{ style }}{% endgeneration %}{% endfor %}"
    assert list_template_variables(template + "{{ eos_token }}") == {"style"}
    with pytest.raises(InputError, match="not valid Jinja"):
        list_template_variables("{% if %}")


@pytest.mark.parametrize(
    "changes", [{"pad_token": None}, {"pad_token": None, "eos_token": None}, {"pad_token": "<image>"}]
)
def test_padded_batch_is_independent_of_pad_token(changes, copy_model):
    directory = copy_model("llava")
    arguments = [make_random_image(32, 32)] * 2, ["Hi", "A longer prompt"]
    expected = make_encoder(directory).process_batch(*arguments)
    edit_json(directory / "tokenizer_config.json", lambda config: config.update(changes))
    np.testing.assert_equal(make_encoder(directory).process_batch(*arguments), expected)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
def test_missing_or_damaged_tokenizer_is_named(name, copy_model):
    directory = copy_model(name)
    (directory / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=r"Cannot read .*tokenizer\.json"):
        make_encoder(directory)
    (directory / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        make_encoder(directory)


def test_tokenizer_without_image_token_is_refused(copy_model, get_tiny_model):
    directory = copy_model("qwen2_5_vl")
    shutil.copy(get_tiny_model("llava") / "tokenizer.json", directory)
    with pytest.raises(InputError, match=r"tokenizer of .* has no image token"):
        make_encoder(directory)


def test_size_overridden_by_pixel_limits_is_refused_unless_stored_in_plan(copy_model):
    directory, arguments = copy_model("qwen2_5_vl"), {"size": {"shortest_edge": 256, "longest_edge": 1024}}
    assert load(directory, processor_args=arguments).processor.image_processor.size.longest_edge == 1024
    edit_json(  # as Qwen2.5-VL is published
        directory / "processor_config.json",
        lambda config: config["image_processor"].update(min_pixels=1024, max_pixels=4096),
    )
    with pytest.raises(InputError, match=r"`size` has no effect.*max_pixels"):
        load(directory, processor_args=arguments)
    assert (
        load(directory, processor_args={"max_pixels": 2048}).processor.image_processor.size.longest_edge
        == 2048
    )
    plan = make_random_plan(identify_family(resolve_model_source(directory)))
    plans = [plan.with_metadata(processor_args=arguments)]
    assert create_variants([directory], plans, [], SourceOptions(), RuntimeOptions())[0].key


@pytest.mark.parametrize(
    ("name", "arguments", "pattern"),
    [
        ("llava", {"enable_thinking": False}, "no setting enable_thinking"),
        ("llava", {"max_pixels": 1024}, "no setting max_pixels"),
        ("llava", {"do_center_crop": False, "crop_size": 16}, "`do_center_crop` is off"),
        ("llava", {"do_normalize": False, "image_mean": [0, 0, 0]}, "`do_normalize` is off"),
        ("qwen2_vl", {"do_center_crop": True}, "does not have that step"),
        ("qwen2_vl", {"do_resize": False, "max_pixels": 1024}, "`do_resize` is off"),
        ("internvl", {"crop_to_patches": False}, "always uses True"),
    ],
)
def test_processor_arg_without_effect_is_refused(name, arguments, pattern, get_tiny_model):
    with pytest.raises(InputError, match=pattern):
        load(get_tiny_model(name), processor_args=arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llava", {"size": 48, "image_mean": [0.1, 0.2, 0.3], "resample": 2}),
        ("idefics3", {"do_image_splitting": False, "size": {"longest_edge": 32}}),
        ("internvl", {"max_patches": 1}),
    ],
)
def test_processor_arg_with_effect_changes_pixels(name, arguments, get_tiny_model):
    default, changed = (
        load(get_tiny_model(name), processor_args=processor_args).prompt_encoder.process_prompt(
            make_random_image(90, 40), "Hi"
        )["pixel_values"]
        for processor_args in ({}, arguments)
    )
    assert not np.array_equal(default, changed)


@pytest.mark.parametrize("name", TINY_FAMILIES)
def test_extreme_image_is_encoded_or_named(name, get_tiny_model, tmp_path):
    model = load(get_tiny_model(name))
    for size in ((20000, 2), (1, 900), (1, 1)):
        Image.new("RGB", size).save(path := tmp_path / "extreme.png")
        try:
            (encoded,) = model.image_encoder.encode_images([ImageFile(path)])
        except InputError as error:
            assert f"extreme.png ({size[0]}×{size[1]} pixels)" in str(error)
        else:
            assert encoded.features.isfinite().all()


def test_generate_names_only_the_rejected_image(get_tiny_model, tmp_path):
    paths = [tmp_path / "photo.png", tmp_path / "strip.png"]
    make_random_image(40, 40).save(paths[0])
    for name, size in (("qwen2_5_vl", (20000, 2)), ("llava", (200000, 1))):
        Image.new("RGB", size).save(paths[1])
        with pytest.raises(InputError, match=r"the image \S+strip\.png") as raised:
            generate(get_tiny_model(name), "Hi", paths)
        assert "photo.png" not in str(raised.value)
