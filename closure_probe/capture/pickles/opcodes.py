"""A pickle's opcodes, read one at a time. Long data is stepped over, never loaded."""

from __future__ import annotations

import os
import pickle
import pickletools
from collections.abc import Iterator
from typing import BinaryIO

LONGEST_ARGUMENT = 256

_PREFIX_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {
    op.code.encode("latin-1"): (op.name, op.arg.n if op.arg else 0) for op in pickletools.opcodes
}
_TWO_LINES = ("GLOBAL", "INST")


class Malformed(Exception):
    """An unreadable file. The message completes a sentence that starts with the file's name."""


class OpcodeReader:
    """Reads a file that is one pickle, with any array data that joblib wrote between opcodes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, _checked_length(file)
        self.position = 0

    def opcodes(self) -> Iterator[tuple[str, bytes | None, int]]:
        """Up to the next STOP: each opcode's name, its argument unless long, and its length."""
        file = self._file
        while True:
            position, code = self.position, file.read(1)
            if code not in _OPCODES:
                raise (
                    Malformed(f"is damaged: byte {position:,} is no opcode")
                    if code
                    else _cut(position)
                )
            name, length = _OPCODES[code]
            argument: bytes | None
            if length >= 0:
                argument, size = file.read(length), 1 + length
            elif length == pickletools.UP_TO_NEWLINE:
                argument = b"".join(_line(file, position) for _ in range(1 + (name in _TWO_LINES)))
                size = 1 + len(argument)
            else:
                width = _PREFIX_WIDTHS[length]
                length = int.from_bytes(file.read(width), "little")
                argument, size = None, 1 + width + length
                if length <= LONGEST_ARGUMENT:
                    argument = file.read(length)
                elif position + size <= self._end:
                    file.seek(position + size)
            reach = size + int.from_bytes(argument or b"", "little") if name == "FRAME" else size
            if position + reach > self._end:
                raise _cut(position)
            self.position += size
            if name == "STOP":
                return
            yield name, argument, size

    def skip(self, length: int, *, is_padded: bool) -> None:
        """Step over raw data. Padding comes before it, and starts with its own length."""
        if is_padded:
            length += 1 + int.from_bytes(self._file.read(1), "little")
        if not 0 <= length <= self._end - self.position:
            raise _cut(self.position)
        self.position = self._file.seek(self.position + length)

    def check_ended(self) -> None:
        if more := self._end - self.position:
            raise Malformed(f"is not one pickle: {more:,} more bytes follow the first")


def _checked_length(file: BinaryIO) -> int:
    """The file's length, if it starts and ends as a pickle does.

    Both ends are enough to refuse most files that are no whole pickle.
    """
    start, length = file.read(2), file.seek(0, os.SEEK_END)
    if not length:
        raise Malformed("is empty")
    if start[:1] != pickle.PROTO or start[1:] not in (b"", b"\x02", b"\x03", b"\x04", b"\x05"):
        raise Malformed("is not a pickle of protocol 2 to 5")
    file.seek(-1, os.SEEK_END)
    if file.read(1) != pickle.STOP:
        raise Malformed("is truncated, or more than one pickle: it does not end as a pickle does")
    file.seek(0)
    return length


def _line(file: BinaryIO, position: int) -> bytes:
    line = file.readline(LONGEST_ARGUMENT * 4)
    if not line.endswith(b"\n"):
        raise Malformed(f"is truncated or damaged: the name at byte {position:,} has no end")
    return line


def _cut(position: int) -> Malformed:
    return Malformed(f"is truncated or damaged: the item at byte {position:,} runs past its end")
