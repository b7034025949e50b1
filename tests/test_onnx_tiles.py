"""On a CPU, the vision encoder runs on one tile at a time."""

from unittest.mock import Mock

import numpy as np
import pytest

from cast_export.onnx.runtime import OnnxModel
from tests.helpers.exports import TOLERANCE, export_checkpoint, fold_checkpoint
from tests.test_onnx import make_padded_inputs


@pytest.mark.parametrize("name", ["idefics3", "llava", "internvl", "gemma3"])
def test_encode_images_by_tile_equals_one_batch(name, get_tiny_model, tmp_path):
    base = get_tiny_model(name)
    directory = export_checkpoint(fold_checkpoint(base, tmp_path / "baked"), tmp_path / "onnx")
    engine = OnnxModel(directory, provider="cpu").engine
    inputs = {key: value.numpy() for key, value in make_padded_inputs(base).items()}
    feed = {"pixel_values": inputs["pixel_values"]}
    if name == "idefics3":
        feed["pixel_attention_mask"] = inputs["pixel_attention_mask"] > 0
        assert not feed["pixel_values"][0, -1].any()  # a padding tile
    (expected,) = engine.vision.run(None, feed)
    engine.vision = Mock(wraps=engine.vision)
    np.testing.assert_allclose(engine.encode_images(inputs)["image_features"], expected, atol=TOLERANCE)
    assert engine.vision.run.call_count == len(expected) > 1
