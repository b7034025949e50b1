"""Locate and read AMBER's queries, annotations and word lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cast_export.benchmarks.inputs import BenchmarkInputs
from cast_export.datasets.readers import read_rows, read_text
from cast_export.datasets.rows import ID_COLUMNS, Row, normalize_id
from cast_export.errors import InputError

ANNOTATIONS_FILE, RELATION_FILE, SAFE_WORDS_FILE = "annotations.json", "relation.json", "safe_words.txt"
_SUPPORT_FILES = (ANNOTATIONS_FILE, RELATION_FILE, SAFE_WORDS_FILE)


@dataclass(frozen=True)
class AmberFiles:
    """The entries of `data`, by role.

    Attributes:
        query_sources: The query files or datasets. If `data` names none, those in its directory.
        has_explicit_queries: Whether `data` names `query_sources`.
        candidate_paths: The paths at which the annotations and word lists may be, in order of priority.
    """

    query_sources: tuple[str | Path, ...]
    has_explicit_queries: bool
    candidate_paths: tuple[Path, ...]

    @classmethod
    def from_inputs(cls, inputs: BenchmarkInputs) -> AmberFiles:
        files = [Path(source) for source in inputs.data if Path(source).name in _SUPPORT_FILES]
        roots = [
            directory
            for source in inputs.data
            for directory in (Path(source), Path(source, "data"))
            if (directory / ANNOTATIONS_FILE).is_file()
        ]
        queries = tuple(
            source
            for source in inputs.data
            if Path(source) not in files and {Path(source), Path(source, "data")}.isdisjoint(roots)
        )
        roots += [file.parent for file in files]
        # The repository keeps the queries in data/query, and the other files in data.
        roots += [
            parent
            for query in queries
            if Path(query).is_file()
            for parent in Path(query).absolute().parents[:2]
        ]
        return cls(
            queries or tuple(_find_query_files(roots)),
            bool(queries),
            (*files, *(root / name for root in roots for name in _SUPPORT_FILES)),
        )

    def find_file(self, name: str) -> Path:
        """Return the path of the support file `name`, or raise `InputError`."""
        for path in self.candidate_paths:
            if path.name == name and path.is_file():
                return path
        raise InputError(
            f"AMBER's {name} is not beside the queries. Add AMBER's data directory as another data=PATH."
        )

    def read_annotations(self) -> dict[str, Row]:
        """Return the rows of annotations.json, by question id."""
        rows = read_rows(self.find_file(ANNOTATIONS_FILE))
        return {normalize_id(row.require_text("id", *ID_COLUMNS)): row for row in rows}

    def read_associations(self) -> dict[str, list[str]]:
        """Return relation.json: the other words for each object."""
        path = self.find_file(RELATION_FILE)
        try:
            return TypeAdapter(dict[str, list[str]]).validate_json(read_text(path))
        except ValidationError as error:
            raise InputError(
                f"{path} does not map objects to lists of words ({error.errors()[0]['msg']}). "
                "Download it again."
            ) from error

    def read_safe_words(self) -> frozenset[str]:
        """Return the words that are never scored as hallucinated."""
        return frozenset(read_text(self.find_file(SAFE_WORDS_FILE)).split())


def _find_query_files(roots: list[Path]) -> Iterator[Path]:
    """Yield the fewest files that hold all the queries of the first of `roots` that has any."""
    for root in roots:
        paths = {path.stem: path for path in sorted((*root.glob("query_*.json"), *root.glob("query/*.json")))}
        if "query_all" in paths:
            yield paths["query_all"]
        else:  # query_discriminative contains each query_discriminative-DIMENSION
            yield from (
                p for stem, p in paths.items() if "-" not in stem or stem.partition("-")[0] not in paths
            )
        if paths:
            return
