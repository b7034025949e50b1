"""Atomic outputs, which replace only the files that cast-export wrote."""

import logging
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from cast_export import manifest
from cast_export.errors import InputError
from cast_export.manifest import MANIFEST_FILE, Manifest
from cast_export.record import RECORD_FILE, Record

logger = logging.getLogger(__name__)

# Entries of the workspace. `_REPLACED` exists only while a replacement is incomplete.
_STAGED, _REPLACED, _JOURNAL = "new", "replaced", "journal.json"
# Loaders open these first, so they are removed first and installed last: a partial output does not load.
_ENTRY_FILES = ("config.json", RECORD_FILE.as_posix(), MANIFEST_FILE)
_REHASH_LIMIT_BYTES = 64 * 2**20  # a larger file is hashed a second time only if its status has changed


@contextmanager
def stage_directory(
    out: str | Path, *, kind: str, overwrite: bool = False, inputs: Iterable[object] = ()
) -> Iterator[Path]:
    """Yield an empty directory whose files, with their manifest, move to `out` if the block succeeds.

    Args:
        out: The output directory. Entries that cast-export did not write there are never moved.
        kind: The kind of the `Record` that the block writes.
        overwrite: Whether to replace the unmodified files of an existing output of the same kind.
        inputs: The run's inputs. A path among them may not be `out`, or be or contain a replaced file.
    """
    target = Path(out).resolve()
    destination = _Destination(target, overwrite, inputs)
    with _open_workspace(target) as workspace:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            _require_replaceable(target, _read_kind(target) is not None, overwrite=True)
        destination.list_replaceable(kind, new_names=())
        staged = workspace / _STAGED
        staged.mkdir()
        yield staged
        new_manifest = Manifest.build(staged, kind)
        new_manifest.save(staged / MANIFEST_FILE)
        try:
            destination.commit(workspace, new_manifest)
        except (InputError, OSError) as error:
            _roll_back(workspace, target)
            kept_directory = staged.rename(_find_unused_sibling(target, "new"))
            raise InputError(
                f"{target} was not replaced: {str(error).rstrip('.')}. "
                f"This run's output is kept in {kept_directory}."
            ) from error


@contextmanager
def stage_file(
    out: str | Path, *, overwrite: bool = False, is_replaceable: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield a path that is renamed to `out` if the block succeeds.

    Args:
        out: The output file.
        overwrite: Whether to replace an existing file.
        is_replaceable: Returns whether cast-export wrote an existing file. No other file is replaced.
    """
    target = Path(out).resolve()
    with _open_workspace(target) as workspace:
        if target.exists():
            _require_replaceable(target, target.is_file() and is_replaceable(target), overwrite)
        yield workspace / _STAGED
        (workspace / _STAGED).replace(target)


class _Destination:
    """An output directory, checked before a run and again before the run's files are moved into it."""

    def __init__(self, target: Path, overwrite: bool, inputs: Iterable[object]) -> None:
        self._target, self._overwrite = target, overwrite
        self._inputs = {Path(path).resolve(): path for path in inputs if isinstance(path, str | Path)}
        self._verified_statuses: set[tuple[str, str, int, int, int]] = set()
        self._require_no_input([target])

    def list_replaceable(self, kind: str, new_names: Collection[str]) -> set[str]:
        """Return the files to remove before `new_names` are installed. Raise if that would lose data."""
        target, names = self._target, set[str]()
        if (existing_kind := _read_kind(target)) is not None:
            if kind != existing_kind:
                raise InputError(
                    f"{target} holds an output of kind {existing_kind!r}, and this run writes {kind!r}. "
                    "Pass another out=PATH."
                )
            _require_replaceable(target, True, self._overwrite)
            names, modified = self._inspect_files(new_names)
            self._require_no_input(target / prefix for name in names for prefix in _list_prefixes(name))
            if modified:
                raise InputError(
                    f"overwrite=True would lose the changes made to {', '.join(sorted(modified))} in "
                    f"in {target}. Rename or move each changed file, or pass another out=PATH."
                )
        # A loader would prefer either weights file of the user's to the new weights, or mix the two.
        reserved = (manifest.SINGLE_SHARD, manifest.SHARD_INDEX) if kind == "checkpoint" else ()
        for name in (*new_names, *reserved):
            if conflict := _find_conflict(target, name, names):
                raise InputError(
                    f"{conflict} was not written by cast-export, and conflicts with the new {kind} output. "
                    "Rename or move it, or pass another out=PATH."
                )
        return names

    def commit(self, workspace: Path, new_manifest: Manifest) -> None:
        target, staged = self._target, workspace / _STAGED
        if not target.exists():
            staged.rename(target)
            return
        new_files = new_manifest.files | manifest.compute_digests(staged, [MANIFEST_FILE])
        old_names = self.list_replaceable(new_manifest.kind, new_files)
        if old_names and MANIFEST_FILE not in old_names:
            _back_up(target, old_names - manifest.list_legacy_weights(target, Record.load(target)))
        Manifest(new_manifest.kind, new_files).save(workspace / _JOURNAL)
        (workspace / _REPLACED).mkdir()
        _move_files(target, workspace / _REPLACED, reversed(_sort_for_install(old_names)))
        _move_files(staged, target, _sort_for_install(new_files))
        (workspace / _REPLACED).rename(workspace / "discarded")  # the commit point
        for parent in sorted(
            {prefix for name in old_names for prefix in _list_prefixes(name)[1:]}, reverse=True
        ):
            with suppress(OSError):  # it is not empty
                (target / parent).rmdir()

    def _inspect_files(self, new_names: Collection[str]) -> tuple[set[str], list[str]]:
        """Return the existing files that cast-export wrote, and those of them that were modified since."""
        target = self._target
        if not (target / MANIFEST_FILE).is_file():
            record = Record.load(target)
            names = manifest.list_legacy_small_files(target, record, new_names)
            names |= manifest.list_legacy_weights(target, record)
            return names, manifest.list_legacy_edits(target, names)
        expected = Manifest.load(target / MANIFEST_FILE).files
        names = {name for name in (*expected, MANIFEST_FILE) if os.path.lexists(target / name)}
        modified = {name for name in names if not manifest.is_regular_file(target, name)}
        statuses = {}
        for name in names - modified - {MANIFEST_FILE}:
            status = (target / name).stat()
            key = (name, expected[name], status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if status.st_size <= _REHASH_LIMIT_BYTES or key not in self._verified_statuses:
                statuses[name] = key
        digests = manifest.compute_digests(target, statuses)
        self._verified_statuses |= {key for name, key in statuses.items() if digests[name] == expected[name]}
        return names, [*modified, *(name for name in digests if digests[name] != expected[name])]

    def _require_no_input(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path in self._inputs:
                raise InputError(
                    f"Writing {self._target} would replace the input {self._inputs[path]}. "
                    "Pass another out=PATH."
                )


def _read_kind(directory: Path) -> str | None:
    """Return the kind of output in `directory`, or None if cast-export did not write there."""
    if (directory / MANIFEST_FILE).is_file():
        return Manifest.load(directory / MANIFEST_FILE).kind
    return Record.load(directory).kind if Record.exists(directory) else None


def _require_replaceable(target: Path, is_managed: bool, overwrite: bool) -> None:
    if not is_managed:
        raise InputError(f"{target} exists and cast-export did not write it. Pass another out=PATH.")
    if not overwrite:
        raise InputError(f"{target} already exists. Pass overwrite=True to replace it.")


def _list_prefixes(name: str) -> list[Path]:
    """Return the relative path `name`, then each of its parent directories."""
    return [Path(name), *Path(name).parents[:-1]]


def _find_conflict(directory: Path, name: str, removed_names: Collection[str] = ()) -> Path | None:
    """Return the entry that prevents creating `name` in `directory` once `removed_names` are gone."""
    path, *parents = (directory / prefix for prefix in _list_prefixes(name))
    for parent in parents:
        if os.path.lexists(parent) and not (parent.is_dir() and parent.resolve() == parent):
            return parent
    return path if os.path.lexists(path) and name not in removed_names else None


def _find_unused_sibling(target: Path, suffix: str) -> Path:
    names = (f"{target.name}-{suffix}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(path for path in map(target.with_name, names) if not os.path.lexists(path))


def _back_up(target: Path, names: Iterable[str]) -> None:
    backup_directory = _find_unused_sibling(target, "backup")
    for name in names:
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(target / name, backup_directory / name)
    logger.warning(
        f"{target} has no {MANIFEST_FILE}, so edits to its files cannot be detected. "
        f"The replaced files, except for weights, are copied to {backup_directory}."
    )


def _sort_for_install(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name in _ENTRY_FILES, name))


def _move_files(source: Path, destination: Path, names: Iterable[str]) -> None:
    for name in names:
        if conflict := _find_conflict(destination, name):
            raise InputError(
                f"{source / name} cannot be moved to {destination}, because {conflict} exists. "
                f"Rename or move {conflict.name}, and run again."
            )
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(destination / name)


def _roll_back(workspace: Path, target: Path) -> None:
    """Undo an incomplete replacement. This can itself be interrupted and repeated."""
    staged, replaced, journal = workspace / _STAGED, workspace / _REPLACED, workspace / _JOURNAL
    if not replaced.exists():
        return
    if journal.exists():
        expected = Manifest.load(journal).files
        installed = [
            name
            for name in expected
            if not (staged / name).exists() and manifest.is_regular_file(target, name)
        ]
        unmodified = dict(manifest.compute_digests(target, installed).items() & expected.items())
        _move_files(target, staged, reversed(_sort_for_install(unmodified)))
        journal.unlink()
    _move_files(replaced, target, _sort_for_install(manifest.list_files(replaced)))
    shutil.rmtree(replaced)


@contextmanager
def _open_workspace(target: Path) -> Iterator[Path]:
    """Yield a hidden, locked directory beside `target`, so that moving a file there is a rename."""
    workspace = target.with_name(f".{target.name}.partial")
    lock = FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {target}. Wait, or pass another out=PATH.") from None
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error}. Pass another out=PATH.") from error
    try:
        _clear_workspace(workspace, target)  # left by a killed run
        workspace.mkdir()
        try:
            yield workspace
        finally:
            _clear_workspace(workspace, target)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{target} was not written: {error}. If the disk is full, free some space and run again."
        ) from error
    finally:
        # On POSIX the file must be unlinked while it is held: filelock rejects a lock on an unlinked inode.
        # Windows refuses to unlink an open file, and there filelock deletes it on release.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _clear_workspace(workspace: Path, target: Path) -> None:
    _roll_back(workspace, target)
    if (workspace / "old").exists():  # a killed run of version 0.1.0 left the whole earlier output here
        restored = _find_unused_sibling(target, "backup") if target.exists() else target
        (workspace / "old").rename(restored)
        logger.warning(f"The output that an interrupted run was replacing is restored to {restored}.")
    shutil.rmtree(workspace, onexc=_unlink_read_only)


def _unlink_read_only(_function: object, path: str, _error: BaseException) -> None:
    """Handle an error of `rmtree`. Windows refuses to unlink a file that has the read-only attribute."""
    with suppress(OSError):
        if Path(path).is_file():
            Path(path).chmod(stat.S_IWRITE)
            Path(path).unlink()
