"""The calls, fields and enum values of a FileDescriptorSet.

The numbers here are those of the fields in google/protobuf/descriptor.proto.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

SOURCE_CODE_INFO = 9
REPEATED = 3
SCALARS = (
    "- double float int64 uint64 int32 fixed64 fixed32 bool string group message bytes uint32 enum "
    "sfixed32 sfixed64 sint32 sint64"
).split()


def varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def to_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + to_varint(value >> 7)


class Message:
    """A descriptor, which holds only varints and length-delimited fields."""

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.chunks: dict[int, list[bytes]] = defaultdict(list)
        self.encoded: list[tuple[int, bytes]] = []
        at = 0
        while at < len(data):
            start = at
            tag, at = varint(data, at)
            value, at = varint(data, at)
            if tag & 7 == 0:
                self.numbers[tag >> 3] = value
            elif tag & 7 == 2:
                self.chunks[tag >> 3].append(data[at : at + value])
                at += value
            else:
                raise ValueError(f"a descriptor has no field of wire type {tag & 7}")
            self.encoded.append((tag >> 3, data[start:at]))

    def text(self, field: int) -> str:
        return b"".join(self.chunks[field]).decode()

    def each(self, field: int) -> list["Message"]:
        return [Message(chunk) for chunk in self.chunks[field]]


def select(descriptors: bytes, package: str) -> bytes:
    """One package with the well-known types that it imports, and no comments."""
    kept = b""
    for file in Message(descriptors).each(1):
        if file.text(2) in (package, "google.protobuf"):
            bare = b"".join(data for field, data in file.encoded if field != SOURCE_CODE_INFO)
            kept += b"\x0a" + to_varint(len(bare)) + bare
    return kept


def lines(descriptors: bytes) -> set[str]:
    files = [file for file in Message(descriptors).each(1) if file.text(2) != "google.protobuf"]
    return {f"{file.text(1)}: {line}" for file in files for line in of_file(file)}


def of_file(file: Message) -> Iterator[str]:
    package = file.text(2)
    yield from of_types(package, file.each(4), file.each(5))
    for service in file.each(6):
        for call in service.each(2):
            takes = "stream " * call.numbers.get(5, 0) + call.text(2)
            gives = "stream " * call.numbers.get(6, 0) + call.text(3)
            yield f"rpc {package}.{service.text(1)}/{call.text(1)}({takes}) returns ({gives})"


def of_types(scope: str, messages: list[Message], enums: list[Message]) -> Iterator[str]:
    for enum in enums:
        for value in enum.each(2):
            yield f"enum {scope}.{enum.text(1)}.{value.text(1)} = {value.numbers.get(2, 0)}"
    for message in messages:
        name = f"{scope}.{message.text(1)}"
        yield f"message {name}"
        yield from of_types(name, message.each(3), message.each(4))
        for field in message.each(2):
            kind = field.text(6) or SCALARS[field.numbers[5]]
            if field.numbers.get(4) == REPEATED:
                kind = f"repeated {kind}"
            if 9 in field.numbers:  # An `optional` field has a oneof of its own.
                kind += f" in oneof {message.each(8)[field.numbers[9]].text(1)}"
            yield f"field {name}.{field.text(1)} = {field.numbers[3]}: {kind}"


def path_of(line: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", line.split()[2].partition("(")[0]))
