"""One record of a data file in any format, with lookup by alternative column names."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from cast_export.datasets.cells import extract_names, is_missing_value, is_placeholder
from cast_export.datasets.cells import normalize_object_name as normalize_object_name
from cast_export.datasets.conversations import UserTurn, find_user_turn
from cast_export.errors import InputError

MAX_QUESTION_LENGTH = 20_000
_OUTER_IMAGE_TAG = re.compile(r"^<image>\s*|(?:\n|(?<=[.?!]))\s*<image>$")

IMAGE_COLUMNS = (
    "image",
    "image_path",
    "image_file",
    "image_name",
    "file_name",
    "filename",
    "file",
    "path",
    "img",
    "images",
    "image_src",
    "image_id",
    "image_file_name",
    "image_url",
    "img_path",
    "file_path",
)
QUESTION_COLUMNS = ("question", "prompt", "instruction", "query", "text")
OBJECT_COLUMNS = ("objects", "object_list", "labels")
CONVERSATION_COLUMNS = ("conversations", "messages", "conversation", "texts")
# Read as `objects` where they contain names. They can also be answers, class indices or question types.
LABEL_COLUMNS = (
    "object",
    "object_names",
    "label",
    "label_name",
    "label_names",
    "class",
    "classes",
    "class_name",
    "class_names",
    "class_label",
    "categories",
    "category",
    "category_name",
    "category_names",
    "tags",
    "tag",
    "keywords",
    "annotations",
)
DATASET_CLASSES_COLUMN = "dataset_classes"  # classes of the dataset, including those that no row lists
ID_COLUMNS = ("question_id", "qid", "id", "index")
BOOLEAN_VALUES = {
    "yes": True,
    "y": True,
    "true": True,
    "1": True,
    "no": False,
    "n": False,
    "false": False,
    "0": False,
}


@cache
def normalize_column_name(column_name: str) -> str:
    """Return one name for `Question ID`, `question-id` and `questionId`."""
    return re.sub(r"[\W_]+", "", column_name).casefold()


# The columns that identify a header row, or a record as opposed to a wrapper around records.
KNOWN_COLUMNS = {
    normalize_column_name(name)
    for names in (IMAGE_COLUMNS, QUESTION_COLUMNS, CONVERSATION_COLUMNS, OBJECT_COLUMNS, ID_COLUMNS)
    for name in (*names, "answer", "label", "code", "doc_id")
}


def normalize_id(value: object) -> str:
    """Return `value` as text without ".0": an integer column with an empty cell is saved as floats."""
    text = str(value)
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


class Row:
    """A record. Methods that take `columns` try those alternative names in order.

    Args:
        fields: Values by column name. Anything but a mapping raises `InputError`.
        location: The file and line, which prefix error messages.
    """

    def __init__(self, fields: Any, location: str) -> None:
        self.location = location
        if not isinstance(fields, Mapping):
            raise self.make_error('this is not a record. Write each one like {"image": "image.jpg"}.')
        self._raw_fields = fields
        self._fields = {normalize_column_name(key): value for key, value in fields.items()}

    @property
    def column_names(self) -> list[str]:
        """The column names as the file spells them."""
        return list(self._raw_fields)

    def replace(self, **fields: Any) -> Row:
        """Return a copy with `fields` added or overwritten."""
        names = set(map(normalize_column_name, fields))
        kept = {
            key: value for key, value in self._raw_fields.items() if normalize_column_name(key) not in names
        }
        return Row(kept | fields, self.location)

    def make_error(self, message: str) -> InputError:
        """Return an `InputError` with the row's location before `message`."""
        return InputError(f"{self.location}: {message}")

    def find_column(self, *columns: str) -> str | None:
        """Return the first of `columns` that the row has, even if its value is empty."""
        for column in columns:
            if normalize_column_name(column) in self._fields:
                return column
        return None

    def get(self, *columns: str) -> Any:
        """Return the first non-empty value among `columns`, or None."""
        for column in columns:
            value = self._fields.get(normalize_column_name(column))
            if isinstance(value, str):
                if value := value.strip():
                    return value
            elif value is not None and value == value:  # pandas writes an empty cell as NaN
                return value
        return None

    def get_text(self, *columns: str) -> str | None:
        """Return the first non-empty value among `columns` as text, or None."""
        value = self.get(*columns)
        if isinstance(value, (list, dict, bytes)):
            raise self.make_error(f"`{self.find_column(*columns)}` must be text. Give one value there.")
        return None if value is None else str(value).replace("\r\n", "\n")

    def require_text(self, *columns: str) -> str:
        """Return the first non-empty value among `columns` as text, or raise `InputError`."""
        if (text := self.get_text(*columns)) is None:
            raise self.make_missing_error(columns[0])
        return text

    def make_missing_error(self, column: str) -> InputError:
        """Return the `InputError` for a missing or empty `column`."""
        return self.make_error(
            f"`{column}` is missing or empty. Add it; the fields here are {', '.join(self._raw_fields)}."
        )

    def parse_boolean(self, *columns: str) -> bool:
        """Parse a required yes/no, true/false or 1/0 value from `columns`."""
        text = self.require_text(*columns)
        if (boolean := BOOLEAN_VALUES.get(normalize_id(text).lower().rstrip("."))) is None:
            raise self.make_error(f"`{self.find_column(*columns)}` is {text!r}. Write yes or no.")
        return boolean

    def get_question(self) -> str | None:
        """Return the text of the user turn, else the question column, else None. Image tags are removed."""
        if turn := self.find_user_turn():
            question = turn.text or None
        else:
            question = _OUTER_IMAGE_TAG.sub("", self.get_text(*QUESTION_COLUMNS) or "") or None
        if question and len(question) > MAX_QUESTION_LENGTH:
            raise self.make_error(
                f"the question is over {MAX_QUESTION_LENGTH:,} characters long. Shorten it."
            )
        return question

    def find_user_turn(self) -> UserTurn | None:
        """Return the user turn that supplies the question, or None if the row is not a conversation."""
        if self.get("conversations") is not None:
            column = "conversations"
        elif isinstance(self.get("prompt"), list):  # TRL's conversational format
            column = "prompt"
        elif self.get(*QUESTION_COLUMNS) is None and self.get(*CONVERSATION_COLUMNS) is not None:
            column = next(name for name in CONVERSATION_COLUMNS if self.get(name) is not None)
        else:
            return None
        if (turn := find_user_turn(self.get(column))) is None and column != "texts":  # may be captions
            raise self.make_error(
                f'`{column}` has no user turn. Write it like [{{"role": "user", "content": "Why?"}}].'
            )
        return turn

    def require_question(self) -> str:
        """Return the row's question, or raise `InputError`."""
        if (question := self.get_question()) is None:
            raise self.make_missing_error("question")
        return question

    def parse_labels(self, *columns: str) -> frozenset[str] | None:
        """Parse object names from a list, or from text: `cat, dog`, `cat; dog` or `["cat", "dog"]`.

        `none` is an empty list. An empty cell and `N/A` return None.
        """
        value = self.get(*columns)
        if value is None:
            return None
        if (names := extract_names(value)) is None:
            raise self.make_error(
                f'`{self.find_column(*columns)}` must contain names. Write it like ["cat", "dining table"].'
            )
        if names and all(map(is_missing_value, names)):
            return None
        return frozenset(normalize_object_name(name) for name in names if not is_placeholder(name))
