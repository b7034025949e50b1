"""Each annotation format gives the object lists that it encodes."""

import csv
import json
import shutil

import pytest
from PIL import Image

from cast_export import score
from cast_export.datasets import ImageFile, Vocabulary, read_dataset
from cast_export.datasets.formats import coco
from cast_export.datasets.layouts import read_normalized_rows
from cast_export.errors import InputError

CLASSES = ["cat", "dining table", "forklift"]
TRAIN = {"a.png": ["cat", "dining table"], "b.png": ["cat"], "c.png": []}
VALIDATION = {"a.png": ["dining table"]}
ENCODINGS = {
    "clean": str.encode,
    "notepad": lambda text: ("\ufeff" + text + "\n\n").replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.encode("utf-16"),
}


class Writer:
    """Writes files under `root`, and gives every image different pixels."""

    def __init__(self, root, encode):
        self.root, self._encode, self._image_count = root, encode, 0

    def write_text(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self._encode(text))
        return path

    def write_json(self, name, value):
        return self.write_text(name, json.dumps(value, indent=1))

    def write_images(self, directory, labels):
        """Return the expected (image key, objects) of `labels`."""
        (self.root / directory).mkdir(parents=True, exist_ok=True)
        for name in labels:
            self._image_count += 1
            Image.new("RGB", (8, 8), (self._image_count, 0, 0)).save(self.root / directory / name)
        return [(ImageFile(self.root / directory / name).key, set(labels[name])) for name in labels]

    def write_yolo_labels(self, directory, labels):
        for name, objects in labels.items():
            lines = [f"{CLASSES.index(label)} 0.5 0.5 0.2 0.2\n" for label in objects]
            self.write_text(f"{directory}/{name[:-4]}.txt", "".join(lines))

    def write_voc_labels(self, directory, labels):
        for name, objects in labels.items():
            elements = "".join(
                f"<object><part><name>head</name></part><name>{label.replace(' ', '')}</name></object>\n"
                for label in objects
            )
            self.write_text(
                f"{directory}/{name[:-4]}.xml",
                '<?xml version="1.0" encoding="utf-8"?>\n<annotation verified="yes">'
                f"<filename>b.png</filename><owner><name>Kim</name></owner>{elements}</annotation>",
            )


@pytest.fixture(params=ENCODINGS)
def writer(request, tmp_path):
    return Writer(tmp_path / "dataset", ENCODINGS[request.param])


@pytest.fixture
def clean_writer(tmp_path):
    return Writer(tmp_path / "dataset", str.encode)


def read_labels(data, **options):
    return [(sample.image.key, sample.objects) for sample in read_dataset(data, **options).samples]


def build_coco(labels, prefix=""):
    categories = [{"id": 0, "name": "my-project", "supercategory": "none"}] + [
        {"id": index, "name": name, "supercategory": "my-project"} for index, name in enumerate(CLASSES, 1)
    ]
    return {
        "images": [{"id": index, "file_name": prefix + name} for index, name in enumerate(labels)],
        "annotations": [
            {"image_id": index, "category_id": CLASSES.index(name) + 1, "segmentation": [[1.5, 2]], "area": 7}
            for index, objects in enumerate(labels.values())
            for name in objects
        ],
        "categories": categories,
    }


@pytest.mark.parametrize(
    "config",
    [
        "train: images/train\nval: images/val\nnames: [cat, Dining_Table, forklift]",
        "path: /content/test/old\ntrain: images/train\nval: [images/val]\ntest:\nnames:\n"
        "  0: cat\n  1: dining table\n  2: forklift",
        "train: C:\\data\\images\\train\nval: val.txt\nnames: ['cat', 'dining table', 'forklift']",
        "path: ../dataset\ntrain: images/train\nval: images/val\nnames: [cat, dining table, forklift]",
    ],
)
def test_yolo_config_gives_labels_of_each_split(writer, config):
    train, validation = (
        writer.write_images("images/train", TRAIN),
        writer.write_images("images/val", VALIDATION),
    )
    writer.write_yolo_labels("labels/train", {name: TRAIN[name] for name in ("a.png", "b.png")})
    writer.write_yolo_labels("labels/val", VALIDATION)
    writer.write_text("val.txt", "./images/val/a.png\n")
    path = writer.write_text("data.yaml", config)
    assert read_labels(path) == read_labels(writer.root) == train
    assert read_labels(f"{path}:val") == validation
    assert read_labels(f"{writer.root}:all") == train + validation
    assert read_dataset(path).label_space.classes == set(CLASSES)


def write_roboflow_split(writer, export_format, split, labels):
    if export_format == "yolo":
        writer.write_yolo_labels(f"{split}/labels", labels)
        writer.write_text(
            "data.yaml",
            f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {CLASSES}\n",
        )
        return writer.write_images(f"{split}/images", labels)
    if export_format == "darknet":
        writer.write_yolo_labels(split, labels)
        writer.write_text(f"{split}/_darknet.labels", "\n".join(CLASSES))
    elif export_format == "voc":
        writer.write_voc_labels(split, labels)
    elif export_format == "coco":
        writer.write_json(f"{split}/_annotations.coco.json", build_coco(labels))
    elif export_format == "createml":
        records = [
            {"image": name, "annotations": [{"label": label, "coordinates": {"x": 1}} for label in objects]}
            for name, objects in labels.items()
        ]
        writer.write_json(f"{split}/_annotations.createml.json", records)
    elif export_format == "boxes":
        lines = [f"{name},8,{label},1\n" for name, objects in labels.items() for label in objects or ["none"]]
        writer.write_text(f"{split}/_annotations.csv", "filename,width,class,xmin\n" + "".join(lines))
    elif export_format == "one-hot":
        lines = [
            ", ".join([name, *(str(int(label in objects)) for label in CLASSES)])
            for name, objects in labels.items()
        ]
        writer.write_text(f"{split}/_classes.csv", "\n".join([", ".join(["filename", *CLASSES]), *lines]))
    else:
        rows = [{"file_name": name, "objects": {"category": objects}} for name, objects in labels.items()]
        writer.write_text(f"{split}/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return writer.write_images(split, labels)


@pytest.mark.parametrize(
    "export_format", ["yolo", "darknet", "voc", "coco", "createml", "boxes", "one-hot", "metadata"]
)
def test_split_directories_keep_calibration_and_evaluation_images_apart(writer, export_format):
    train = write_roboflow_split(writer, export_format, "train", TRAIN)
    validation = write_roboflow_split(writer, export_format, "valid", VALIDATION)
    writer.write_text("README.roboflow.txt", "An export.")
    assert read_labels(writer.root) == train
    assert read_labels(writer.root, samples=1) == train[:1]
    assert read_labels(f"{writer.root}:validation") == validation
    (evaluation_row,) = read_normalized_rows(writer.root, Vocabulary.load_builtin())
    assert evaluation_row.get("image").startswith("valid/")
    assert "my-project" not in read_dataset(writer.root).label_space.classes
    with pytest.raises(InputError, match=r"no split named test.*train, validation"):
        read_dataset(f"{writer.root}:test")


def test_yolo_directory_with_class_list_gives_labels(writer):
    expected = writer.write_images("images", TRAIN)
    writer.write_yolo_labels("labels", TRAIN)
    writer.write_text("classes.txt", "\n".join(CLASSES))
    writer.write_text("labels/b.txt", "0.000000e+00\t0.1 0.1 0.2 0.2 0.3 0.1\n")
    assert read_labels(writer.root) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("train: images\nnames: [cat]", r"a\.txt, line 2: class index 1 has no name"),
        ("train: images\nnames: ['0', '1']", "class index 0 has no name"),
        ("train: images\nnc: 2", "no list of `names`"),
        ("train: train/images\nnames: [cat, dog]", "lists train/images, which does not exist"),
        ("names: [cat, dog]", "lists no images"),
        ("names: [cat", "not valid YAML"),
    ],
)
def test_yolo_invalid_config_reports_cause(clean_writer, config, message):
    clean_writer.write_images("images", TRAIN)
    clean_writer.write_yolo_labels("labels", TRAIN)
    with pytest.raises(InputError, match=message):
        read_dataset(clean_writer.write_text("data.yaml", config))


def test_yolo_split_without_label_files_is_unlabeled_not_empty(clean_writer, caplog):
    clean_writer.write_images("images", TRAIN)
    labels = read_labels(clean_writer.write_text("data.yaml", "train: images\nnames: [cat]"))
    assert [objects for _, objects in labels] == [None] * 3
    assert "no image has a label file" in caplog.text


def test_voc_gives_labels_without_masks_or_parts(writer):
    expected = writer.write_images("VOC2012/JPEGImages", TRAIN)
    for directory in ("SegmentationClass", "SegmentationObject"):
        writer.write_images(f"VOC2012/{directory}", TRAIN)
    writer.write_voc_labels("VOC2012/Annotations", TRAIN)
    assert read_labels(writer.root) == read_labels(writer.root / "VOC2012/Annotations") == expected
    for name, stems in {"train": "a\nb", "val": "c", "trainval": "a\nb\nc", "cat_train": "a -1"}.items():
        writer.write_text(f"VOC2012/ImageSets/Main/{name}.txt", stems)
    assert read_labels(writer.root) == expected[:2]
    shutil.rmtree(writer.root / "VOC2012/Annotations")
    assert read_labels(writer.root) == [(key, None) for key, _ in expected]


def test_voc_difficult_object_is_unsure_and_invalid_file_is_named(clean_writer):
    clean_writer.write_images(".", VALIDATION)
    text = "<annotation><object><name>cat</name><difficult>1</difficult></object></annotation>"
    clean_writer.write_text("a.xml", text)
    (sample,) = read_dataset(clean_writer.root).samples
    assert (sample.objects, sample.unsure) == (set(), {"cat"})
    clean_writer.write_text("a.xml", text[:-5])
    with pytest.raises(InputError, match=r"a\.xml is not valid XML"):
        read_dataset(clean_writer.root)


def build_annotation(objects, **fields):
    results = [{"type": "rectanglelabels", "value": {"x": 1, "rectanglelabels": [name]}} for name in objects]
    return {"result": results, **fields}


def test_label_studio_exports_give_same_labels(writer):
    expected = writer.write_images("images", TRAIN)
    url = "/data/upload/7/1a2b3c4d-{}".format
    tasks = [
        {
            "data": {"photo": url(name)},
            "annotations": [build_annotation(["dog"], was_cancelled=True), build_annotation(objects)],
            "predictions": [build_annotation(["zebra"])],
        }
        for name, objects in TRAIN.items()
    ]
    flat_rows = [
        {"image": url(name), "annotator": 1, "annotation_id": 5, "choice": "Blurry"}
        | {"boxes": [result["value"] for result in build_annotation(objects)["result"]]}
        for name, objects in TRAIN.items()
    ]
    with (writer.root / "export.csv").open("w", newline="") as file:
        csv_writer = csv.DictWriter(file, flat_rows[0])
        csv_writer.writeheader()
        csv_writer.writerows(row | {"boxes": json.dumps(row["boxes"])} for row in flat_rows)
    assert read_labels(writer.write_json("export.json", tasks)) == expected
    assert read_labels(writer.write_json("minimal.json", flat_rows)) == expected
    assert read_labels(writer.root / "export.csv") == expected


def test_label_studio_coco_directory_gives_labels(clean_writer):
    expected = clean_writer.write_images("images", TRAIN)
    clean_writer.write_json("result.json", build_coco(TRAIN, "..\\..\\media\\upload\\7\\"))
    assert read_labels(clean_writer.root) == expected


def test_label_studio_disagreement_is_unsure_and_open_task_is_unlabeled(clean_writer):
    clean_writer.write_images(".", TRAIN)
    annotations = [build_annotation(["cat", "dog"]), build_annotation(["cat"])]
    tasks = [
        {"data": {"image": "a.png"}, "annotations": annotations},
        {"data": {"image": "b.png"}, "annotations": []},
        {
            "data": {"image": "c.png"},
            "annotations": [*annotations, build_annotation(["dog"], ground_truth=True)],
        },
    ]
    samples = read_dataset(clean_writer.write_json("export.json", tasks)).samples
    assert [(sample.objects, sample.unsure) for sample in samples] == [
        ({"cat"}, {"dog"}),
        (None, set()),
        ({"dog"}, set()),
    ]


def test_label_studio_choices_are_labels_without_regions(clean_writer):
    clean_writer.write_images(".", TRAIN)
    rows = [
        {"image": name, "annotator": 1, "annotation_id": 1, "choice": choice}
        for name, choice in (("a.png", "Cat"), ("b.png", {"choices": ["Cat", "Dog"]}))
    ]
    labels = read_labels(clean_writer.write_json("export.json", rows))
    assert [objects for _, objects in labels] == [{"cat"}, {"cat", "dog"}]


def test_coco_file_is_streamed_without_geometry(writer, monkeypatch):
    monkeypatch.delattr(coco, "read_rows")
    sections = coco.load_coco_sections(writer.write_json("coco.json", build_coco(VALIDATION)))
    assert sections["annotations"] == [{"image_id": 0, "category_id": 2}]


def test_coco_file_with_nan_is_read_and_truncated_file_is_rejected(clean_writer):
    expected = clean_writer.write_images(".", TRAIN)
    text = json.dumps(build_coco(TRAIN))
    assert read_labels(clean_writer.write_text("coco.json", text.replace(": 7", ": NaN"))) == expected
    with pytest.raises(InputError, match="line 1: this is not valid JSON"):
        read_dataset(clean_writer.write_text("coco.json", text[:-1]))


@pytest.mark.parametrize(
    "prefix",
    [
        "/srv/old/set/",
        "D:\\old\\set\\",
        "../../media/set/",
        "s3://bucket/set/",
        "/data/local-files/?d=old/set/",
        "old/dataset/set/",
    ],
)
def test_moved_images_are_found_by_trailing_path(clean_writer, prefix):
    clean_writer.write_images(".", TRAIN)
    expected = clean_writer.write_images("set", TRAIN)
    assert read_labels(clean_writer.write_json("coco.json", build_coco(TRAIN, prefix))) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [(["/srv/train/a.png", "/srv/val/a.png"], "both match"), (["val/a.png"], "is not in")],
)
def test_image_from_another_directory_is_not_substituted(clean_writer, names, message):
    clean_writer.write_images(".", TRAIN)
    with pytest.raises(InputError, match=message):
        read_dataset(clean_writer.write_json("data.json", [{"image": name} for name in names]))


def test_symbolic_links_are_followed_once(clean_writer):
    root = clean_writer.root
    clean_writer.write_images("real", VALIDATION)
    clean_writer.write_images("../external/set", VALIDATION)
    clean_writer.write_images("../unrelated", VALIDATION)
    targets = {"alias": "real", "link": "../external/set", "real/loop": "..", "parent": "..", "self": "self"}
    for name, target in (targets | {"link/back": root, "link/up": ".."}).items():
        (root / name).symlink_to(target)
    assert [sample.image_reference for sample in read_dataset(root).samples] == ["link/a.png", "real/a.png"]


def test_heic_is_decoded_upright_and_truncation_is_reported(tmp_path):
    from pillow_heif import from_pillow

    image = Image.new("RGB", (128, 64))
    image.paste("white", (0, 0, 64, 64))
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "IMG_1.HEIC"
    from_pillow(image).save(path, exif=exif.tobytes())
    upright = read_dataset(tmp_path).samples[0].image.open()
    assert upright.size == (64, 128) and min(upright.getpixel((32, 16))) > 240
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"IMG_1\.HEIC"):
        read_dataset(tmp_path)


def test_score_chair_uses_every_split_that_has_captions(clean_writer):
    write_roboflow_split(clean_writer, "yolo", "train", TRAIN)
    write_roboflow_split(clean_writer, "yolo", "valid", {"d.png": ["dining table"]})
    captions = [{"image_id": stem, "caption": "A cat."} for stem in "abcd"]
    answers = clean_writer.write_json("../answers.json", captions)
    assert score("chair", answers, clean_writer.root / "data.yaml").value("chair_s", "answers") == 50
