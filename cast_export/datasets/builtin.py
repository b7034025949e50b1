"""The built-in dataset: mosaics of crops of the built-in images."""

import io
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import sqrt
from typing import TYPE_CHECKING

from cast_export.datasets.builtin_images import IMAGE_GROUPS, Box, BuiltinImage
from cast_export.datasets.images import ImageBytes
from cast_export.datasets.samples import Dataset, LabelSpace, Sample
from cast_export.datasets.vocabulary import Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_SAMPLE_COUNT = 150  # a plan from 50 does not improve the captions of photographs
MIN_CHECKED_SAMPLE_COUNT = 50  # 30 to train on, and the 20 that a held-out interval needs
_MIN_OBJECT_COUNT = 3  # each gives a pair of questions, which costs far less than encoding another image
_MOSAIC_SIZE = 510  # pixels on the longer side
_GRID_SHAPES = ((1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (2, 2), (2, 2), (3, 2), (3, 3))  # columns, rows
# A partly visible object that is below either threshold is `unsure`: neither present nor absent.
_MIN_VISIBLE_FRACTION = 0.7  # of its box's area
_MIN_VISIBLE_SIZE = 24  # square root of its visible area, in pixels
# Always `unsure`: most source images have this color, and CHAIR counts the color word as the fruit.
_COLOR_CLASSES = ("orange",)


@dataclass(frozen=True)
class Tile:
    source_image: BuiltinImage
    crop: Box
    is_flipped: bool


@dataclass(frozen=True)
class Mosaic:
    """An `ImageSource` that renders `tiles` in row-major order, each `tile_size` (width, height) pixels."""

    name: str
    column_count: int
    tile_size: tuple[int, int]
    tiles: tuple[Tile, ...]

    @cached_property
    def key(self) -> str:
        """The key of a file with the content `encode_png()`, so that the two share their cache entries."""
        return ImageBytes(self.encode_png()).key

    def encode_png(self) -> bytes:
        """Return the image as a PNG file. It is uncompressed, so that `key` is fast to compute."""
        buffer = io.BytesIO()
        self.open().save(buffer, "PNG", compress_level=0)
        return buffer.getvalue()

    def open(self) -> Image:
        from PIL import Image, ImageOps

        width, height = self.tile_size
        canvas = Image.new("RGB", (width * self.column_count, height * len(self.tiles) // self.column_count))
        for index, tile in enumerate(self.tiles):
            source = _decode_image(tile.source_image)
            x_scale, y_scale = source.width / 100, source.height / 100
            left, top, right, bottom = tile.crop
            box = (
                left * x_scale,
                top * y_scale,
                min(right * x_scale, source.width),
                min(bottom * y_scale, source.height),
            )
            image = source.resize(self.tile_size, Image.Resampling.BICUBIC, box)
            row, column = divmod(index, self.column_count)
            canvas.paste(ImageOps.mirror(image) if tile.is_flipped else image, (column * width, row * height))
        return canvas


def make_builtin_dataset(
    sample_count: int | None = None, seed: int = 0, vocabulary: Vocabulary | None = None
) -> Dataset:
    """Generate distinct labeled mosaics, each with at least `_MIN_OBJECT_COUNT` objects.

    Args:
        sample_count: Number of mosaics; None for `DEFAULT_SAMPLE_COUNT`. A smaller count gives a prefix.
        seed: Seed of the grid shapes, crops and questions.
        vocabulary: Vocabulary to extend with the mosaics' labels; None for the built-in one.
    """
    rng = random.Random(seed)
    samples_by_crops: dict[object, Sample] = {}  # a mirrored copy is a duplicate too
    while (index := len(samples_by_crops)) < (sample_count or DEFAULT_SAMPLE_COUNT):
        sample = _make_mosaic_sample(index, _select_group_id(index), rng)
        if len(sample.objects or ()) >= _MIN_OBJECT_COUNT:
            crops = tuple((tile.source_image, tile.crop) for tile in _get_tiles(sample))
            samples_by_crops.setdefault(crops, sample)
    samples = tuple(samples_by_crops.values())
    return Dataset("built-in mosaics", samples, "model-labelled", infer_label_space(samples, vocabulary))


def is_mosaic(sample: Sample) -> bool:
    """Return whether `sample` comes from the built-in dataset."""
    return isinstance(sample.image, Mosaic)


def list_distractors(sample: Sample) -> list[str]:
    """Return the distractors of a mosaic's source images, or [] for any other sample.

    One source image's distractor can be in another, so the caller must exclude the labels of `sample`.
    """
    return sorted({name for tile in _get_tiles(sample) for name in tile.source_image.distractors})


def has_only_builtin_samples(samples: Sequence[Sample]) -> bool:
    """Return whether every sample comes from the built-in dataset. This states provenance only."""
    return all(map(is_mosaic, samples))


def infer_label_space(samples: Sequence[Sample], vocabulary: Vocabulary | None = None) -> LabelSpace:
    """Return the label space of the user's samples.

    Args:
        samples: Samples of any origin. The labels of mosaics extend the vocabulary, but not `classes`.
        vocabulary: Vocabulary to extend; None for the built-in one.
    """
    label_space = LabelSpace.from_labels(
        (sample.objects or () for sample in samples if not is_mosaic(sample)), vocabulary
    )
    return _add_mosaic_labels(label_space, filter(is_mosaic, samples))


def add_builtin_samples(dataset: Dataset, samples: Sequence[Sample]) -> Dataset:
    """Return `dataset` with mosaics appended. Each part marks the other's non-COCO classes as `unsure`.

    Args:
        dataset: The user's dataset.
        samples: Samples from `make_builtin_dataset`.
    """
    if not samples:
        return dataset
    label_space = _add_mosaic_labels(dataset.label_space, samples)
    vocabulary = label_space.vocabulary
    combined = (*dataset.samples, *samples)
    mosaic_classes = vocabulary.canonicalize_labels(
        name for sample in combined if is_mosaic(sample) for name in sample.objects or ()
    )
    user_classes = label_space.classes - vocabulary.coco_classes
    mosaic_only_classes = mosaic_classes - user_classes - vocabulary.coco_classes
    return replace(
        dataset,
        label_space=label_space,
        samples=tuple(
            replace(
                sample, unsure=sample.unsure | (user_classes if is_mosaic(sample) else mosaic_only_classes)
            ).canonicalize_labels(vocabulary)
            for sample in combined
        ),
    )


def _add_mosaic_labels(label_space: LabelSpace, mosaics: Iterable[Sample]) -> LabelSpace:
    # The built-in labels hold for these exact words only: an image without "box" may show a "carton".
    labels = {name for sample in mosaics for name in sample.objects or ()}
    return replace(
        label_space, vocabulary=label_space.vocabulary.with_labels(labels, use_synonym_groups=False)
    )


def _get_tiles(sample: Sample) -> tuple[Tile, ...]:
    return sample.image.tiles if isinstance(sample.image, Mosaic) else ()


def _select_group_id(index: int) -> str:
    """The second group, which is held out, has 2 in 5 of the first mosaics and 1 in 5 of the rest."""
    held_out_remainders = (1, 3) if index < MIN_CHECKED_SAMPLE_COUNT else (1,)
    return list(IMAGE_GROUPS)[index % 5 in held_out_remainders]


def _make_mosaic_sample(index: int, group_id: str, rng: random.Random) -> Sample:
    column_count, row_count = rng.choice(_GRID_SHAPES)
    tile_size = _MOSAIC_SIZE // max(column_count, row_count)
    # Omit at least one of the group's images, so that its objects are available as negatives.
    source_images = rng.sample(
        IMAGE_GROUPS[group_id], min(column_count * row_count, rng.randint(2, len(IMAGE_GROUPS[group_id]) - 1))
    )
    source_images += rng.choices(source_images, k=column_count * row_count - len(source_images))
    rng.shuffle(source_images)
    tiles = tuple(
        Tile(source_image, _sample_crop(source_image, rng), rng.random() < 0.5)
        for source_image in source_images
    )
    present: set[str] = set()
    unsure = set(_COLOR_CLASSES)
    for tile in tiles:
        unsure.update(tile.source_image.unsure)
        for name, box in tile.source_image.boxes.items():
            visible_area = _compute_intersection_area(box, tile.crop)
            visible_size = tile_size * sqrt(visible_area / _compute_intersection_area(tile.crop, tile.crop))
            if (
                visible_area >= _MIN_VISIBLE_FRACTION * _compute_intersection_area(box, box)
                and visible_size >= _MIN_VISIBLE_SIZE
            ):
                present.add(name)
            elif visible_area:
                unsure.add(name)
    return Sample(
        Mosaic(f"mosaic-{index:04}", column_count, (tile_size, tile_size), tiles),
        rng.choice(rng.choice(source_images).questions),
        frozenset(present),
        frozenset(unsure - present),
        group_id,
    )


def _sample_crop(source_image: BuiltinImage, rng: random.Random) -> Box:
    """Return a random box that contains one whole object and is as square as `source_image` allows."""
    left, top, right, bottom = rng.choice(list(source_image.boxes.values()))
    min_size = max((right - left) * source_image.aspect_ratio, bottom - top, 35)
    size = rng.uniform(min_size, max(min_size, 100 * max(source_image.aspect_ratio, 1)))
    width, height = min(size / source_image.aspect_ratio, 100), min(size, 100)
    x = rng.uniform(max(0, right - width), min(left, 100 - width))
    y = rng.uniform(max(0, bottom - height), min(top, 100 - height))
    return round(x, 1), round(y, 1), round(x + width, 1), round(y + height, 1)


def _compute_intersection_area(first: Box, second: Box) -> float:
    return max(0, min(first[2], second[2]) - max(first[0], second[0])) * max(
        0, min(first[3], second[3]) - max(first[1], second[1])
    )


@cache
def _decode_image(source_image: BuiltinImage) -> Image:
    return source_image.get_image_file().open()
