"""Read a JSON file, and write a file whole or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from closure_probe.errors import FormatError

FilePath = str | os.PathLike[str]

_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)


def read_json(path: FilePath) -> Any:
    """The value in a JSON file. `FormatError` names the file, and why it has none."""
    try:
        return json.loads(Path(path).read_bytes())
    except UnicodeDecodeError as error:
        why = "truncated" if error.end == len(error.object) else "not text, so not JSON"
        raise FormatError(f"{path} is {why}.") from None
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} {_why_not_json(error)}.") from None
    except (RecursionError, ValueError) as error:
        raise FormatError(f"{path} is not JSON that can be read: {error}.") from None


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc
    if not text.strip():
        return "is empty"
    if marker := _MERGE_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        return f"holds merge markers from line {line}. Resolve the conflict first"
    in_last_value = re.fullmatch(r'("[^"\n]*|[\w.+\\-]*)\s*', text[error.pos :])
    if error.pos and in_last_value and error.msg != "Extra data":
        return f"is truncated: it ends in the middle, at line {error.lineno}"
    return f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"


def as_json(data: dict[str, Any]) -> str:
    """The text of a saved report or diff."""
    return json.dumps(data, indent=1) + "\n"


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"closure-probe-{kind}", "version": version}


def check_header(data: Any, kind: str, version: int, source: str) -> None:
    """Refuse another kind of file, and a version newer than `version`."""
    if not isinstance(data, dict) or data.get("format") != header(kind, version)["format"]:
        raise FormatError(f"{source} is not a closure_probe {kind}.")
    if type(data.get("version")) is not int or data["version"] < 1:
        raise FormatError(f"{source} has no valid format version.")
    if data["version"] > version:
        raise FormatError(
            f"{source} has format version {data['version']}, which is newer than the {version} "
            "that this release reads. Upgrade closure-probe."
        )


def write_atomically(path: FilePath, text: str) -> None:
    target = Path(path)
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        target.write_bytes(text.encode())
        return
    target = target.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
