"""Images that ship inside this project's dependencies. Their boxes and object lists are model-labelled."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cast_export.datasets.images import ImageFile
from cast_export.errors import InputError

type Box = tuple[float, float, float, float]  # left, top, right, bottom, in percent of the image size


@dataclass(frozen=True, eq=False)
class BuiltinImage:
    package_path: str  # PACKAGE/RELATIVE_PATH
    aspect_ratio: float  # width / height
    boxes: dict[str, Box]
    unsure: tuple[str, ...]  # classes that are too small, truncated or ambiguous
    # Absent objects that resemble a present one or usually co-occur with one. They are written from the image
    # content, never selected by a model's errors. Each is absent from the whole group, unless labeled there.
    distractors: tuple[str, ...]
    questions: tuple[str, ...]  # non-caption questions

    def get_image_file(self) -> ImageFile:
        package, _, relative_path = self.package_path.partition("/")
        spec = find_spec(package)  # locates the package directory without the cost of an import
        if spec is None or spec.origin is None:
            raise InputError(f"The built-in data needs the package {package}. Reinstall cast-export.")
        return ImageFile(Path(spec.origin).parent / relative_path)


_ASTRONAUT = BuiltinImage(
    "skimage/data/astronaut.png",
    1.0,
    {
        "person": (4, 2, 70, 100),
        "flag": (0, 0, 22, 80),
        "helmet": (54, 67, 100, 100),
        "rocket": (69, 0, 90, 55),
    },
    ("airplane", "dining table", "hat", "tower", "box", "bird"),
    ("tie", "glasses", "backpack", "watch", "microphone", "necklace", "sports ball", "chair", "clock"),
    ("What training might someone need to use this equipment?", "What occasion could this be?"),
)
_OFFICER = BuiltinImage(
    "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
    512 / 600,
    {
        "person": (5, 3, 100, 100),
        "hat": (29, 3, 74, 27),
        "glasses": (33, 27, 69, 40),
        "tie": (42, 68, 61, 88),
        "flag": (0, 0, 40, 80),
    },
    ("helmet", "bird"),
    ("microphone", "podium", "chair", "necklace", "watch", "book", "handbag", "sword"),
    ("What can be inferred about this profession?", "Why might such formal clothes be worn?"),
)
_CAT = BuiltinImage(
    "skimage/data/chelsea.png",
    451 / 300,
    {"cat": (0, 0, 85, 100)},
    ("bed", "couch", "chair"),
    ("dog", "tiger", "lion", "fox", "mouse", "teddy bear", "bowl", "sports ball"),
    ("What might have caught the animal's attention?", "How should an owner care for this pet?"),
)
_GARAGE = BuiltinImage(
    "skimage/data/motorcycle_left.png",
    741 / 500,
    {
        "motorcycle": (12, 15, 93, 90),
        "bench": (5, 20, 39, 62),
        "bicycle": (0, 22, 16, 47),
        "bottle": (53, 10, 57, 19),
        "shelf": (45, 0, 98, 58),
        "box": (71, 5, 93, 55),
    },
    (
        "chair",
        "bowl",
        "cup",
        "book",
        "suitcase",
        "building",
        "helmet",
        "skis",
        "saddle",
        "backpack",
        "umbrella",
    ),
    ("car", "truck", "person", "refrigerator", "dining table", "skateboard", "tractor", "clock"),
    ("What should be checked before going for a ride?", "How could this space be better organised?"),
)
_PAGODA = BuiltinImage(
    "sklearn/datasets/images/china.jpg",
    640 / 427,
    {"building": (10, 7, 58, 100), "tree": (55, 32, 100, 100), "lake": (50, 48, 87, 70)},
    ("boat", "person", "tower", "tree", "grass", "potted plant"),
    ("clock", "bird", "kite", "bench", "umbrella", "fountain", "flag", "lighthouse", "waterfall"),
    ("Why might tourists want to visit this place?", "What season was this probably taken in?"),
)
_LAUNCH_PAD = BuiltinImage(
    "skimage/data/rocket.jpg",
    640 / 427,
    {"rocket": (45, 29, 56, 97), "tower": (0, 0, 35, 100)},
    ("tower", "building", "airplane"),
    (
        "truck",
        "boat",
        "person",
        "traffic light",
        "clock",
        "flag",
        "moon",
        "lighthouse",
        "wind turbine",
        "helicopter",
    ),
    ("What is likely to happen here next?", "What safety measures would this site need?"),
)
_HORSE = BuiltinImage(
    "skimage/data/horse.png",
    400 / 328,
    {"horse": (4, 2, 98, 96)},
    (),
    ("saddle", "bridle", "person", "cow", "dog", "zebra", "donkey", "deer", "sheep"),
    ("What does an animal like this eat?", "Where could such a design be used?"),
)
_CAMERAMAN = BuiltinImage(
    "skimage/data/camera.png",
    1.0,
    {
        "person": (0, 12, 65, 100),
        "camera": (50, 26, 66, 42),
        "tripod": (45, 38, 80, 100),
        "building": (65, 22, 100, 47),
        "grass": (35, 48, 100, 100),
    },
    ("tie", "tree", "car", "tower", "grass", "building"),
    ("backpack", "handbag", "hat", "glasses", "scarf", "cell phone", "telescope", "umbrella", "sports ball"),
    ("Why would someone choose this spot for filming?", "What is the weather probably like?"),
)
_COFFEE = BuiltinImage(
    "skimage/data/coffee.png",
    600 / 400,
    {
        "cup": (28, 4, 69, 78),
        "spoon": (53, 16, 71, 82),
        "saucer": (12, 18, 80, 97),
        "dining table": (0, 0, 100, 100),
    },
    ("bowl",),
    ("fork", "knife", "napkin", "teapot", "sugar cube", "cookie", "cake", "chair", "drinking straw", "tray"),
    ("At what time of day would people order this?", "How is a drink like this prepared?"),
)
_FLOWER = BuiltinImage(
    "sklearn/datasets/images/flower.jpg",
    640 / 427,
    {"flower": (26, 20, 70, 85)},
    ("potted plant", "tree", "grass"),
    ("vase", "bee", "butterfly", "bird", "rose", "sunflower", "tulip"),
    ("What conditions does this need in order to grow?", "Why would insects be drawn here?"),
)
_COINS = BuiltinImage(
    "skimage/data/coins.png",
    384 / 303,
    {"coin": (4, 5, 99, 96)},
    ("person", "dining table", "bird", "chair", "hat"),
    ("clock", "watch", "ring", "key", "wallet", "banknote", "bottle cap", "cookie"),
    ("Why might a collector value these?", "How old could these be?"),
)

# A mosaic uses one group only, so a held-out group shares no image with the train set.
# The keys are hash inputs and must not change.
IMAGE_GROUPS = {
    "built-in A": (_ASTRONAUT, _OFFICER, _CAT, _GARAGE, _PAGODA, _LAUNCH_PAD, _HORSE),
    "built-in B": (_CAMERAMAN, _COFFEE, _FLOWER, _COINS),
}
