import json
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data directory ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAST_EXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """The directory of a family's tiny checkpoint, built once."""
    from tests.helpers.tiny_models import build_tiny_model

    return cache(lambda name: build_tiny_model(name, tmp_path_factory.mktemp("tiny") / name))


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    """A JSON Lines file of ten small images with object lists, which need no detector."""
    from cast_export.datasets import read_dataset

    directory = tmp_path_factory.mktemp("photos")
    rows = []
    for index, sample in enumerate(read_dataset(None, samples=10).samples):
        sample.image.open().resize((64 + 8 * index, 64)).save(directory / f"{index}.png")
        row = {"image": f"{index}.png", "objects": sorted(sample.objects), "detected_objects": []}
        rows.append(json.dumps(row))
    (directory / "photos.jsonl").write_text("\n".join(rows))
    return directory / "photos.jsonl"


@pytest.fixture(scope="session")
def baked(get_tiny_model, data_file, tmp_path_factory):
    """Tiny LLaVA-1.5, baked and exported. Copy it before changing it."""
    from cast_export import bake

    output_directory = tmp_path_factory.mktemp("baked") / "steered"
    return bake(get_tiny_model("llava"), output_directory, data_file, top_k=6, check=False, onnx=True)


@pytest.fixture
def cli():
    """Run the command in this process, and require an exit code and no traceback."""
    from cast_export.cli import command

    def run_command(*arguments, code=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def builtin_images():
    from cast_export.datasets import read_dataset

    return [sample.image for sample in read_dataset(None, samples=8).samples]


@pytest.fixture
def short_completions(monkeypatch):
    """Limit completions to 6 tokens, as a random model emits no EOS, and add no built-in held-out images."""
    from cast_export.dialogue import Decoding

    for name in (
        "examples.CAPTION_DECODING",
        "examples.OPEN_ANSWER_DECODING",
        "validation.Chair.decoding",
        "gates.IMAGE_DECODING",
    ):
        monkeypatch.setattr(f"cast_export.calibration.{name}", Decoding(max_new_tokens=6))
    monkeypatch.setattr("cast_export.calibration.held_out.MIN_HELD_OUT_IMAGES", 1)
