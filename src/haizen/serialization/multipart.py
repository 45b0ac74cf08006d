"""multipart/form-data bodies, held in memory."""

from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from haizen.core.errors import BadInput, TooLarge, one_line
from haizen.core.settings import MAX_INSTANCES


@dataclass
class Part:
    name: str = ""
    is_file: bool = False
    content_type: bytes = b""
    chunks: list[bytes] = field(default_factory=list)

    @property
    def data(self) -> bytes:
        return b"".join(self.chunks)


class _Collector:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._header = self._value = b""

    def begin_part(self) -> None:
        if len(self.parts) == MAX_INSTANCES:
            raise TooLarge(f"the multipart body has more than {MAX_INSTANCES:,} parts")
        self.parts.append(Part())

    def add_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def add_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(self._value)
            self.parts[-1].name = options.get(b"name", b"").decode(errors="replace")
            self.parts[-1].is_file = b"filename" in options
        elif self._header.lower() == b"content-type":
            self.parts[-1].content_type = self._value.strip()
        self._header = self._value = b""

    def add_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].chunks.append(data[start:end])

    def end(self) -> None:
        self.ended = True


def parse_multipart(body: bytes, content_type: bytes) -> list[Part]:
    # Clients that set the content type by hand lose the boundary, but the body opens with it.
    boundary = parse_options_header(content_type)[1].get(b"boundary") or body[2:200].split(b"\r\n")[0]
    collector = _Collector()
    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": collector.begin_part,
                "on_header_field": collector.add_header,
                "on_header_value": collector.add_value,
                "on_header_end": collector.end_header,
                "on_part_data": collector.add_data,
                "on_end": collector.end,
            },
        ).write(body)
    except FormParserError as error:
        raise BadInput(f"the multipart body is malformed: {one_line(error)}") from None
    if not collector.ended:
        raise BadInput("the multipart body is truncated: its closing boundary is missing")
    return collector.parts
