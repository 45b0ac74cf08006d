"""A client of the routes of 2019."""

import io
import json
import os
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.errors import HaizenError
from haizen.host.http import exchange, transport_to
from haizen.modalities.tensor.nd4j import read_nd4j, write_nd4j
from haizen.modalities.values import to_json


class Client:
    def __init__(
        self,
        input_data_format: str = "NUMPY",
        output_data_format: str | None = None,
        return_output_data_format: str | None = None,
        input_names: list[str] | None = None,
        output_names: list[str] | None = None,
        timeout: float = 60,
        host: str = "http://localhost",
        port: int | None = None,
        url: str | None = None,
    ) -> None:
        if not url and not port:
            raise ValueError("the client needs a port")
        self.url, self.timeout = url or f"{host}:{port}", timeout
        self.input_names, self.output_names = input_names, output_names
        self._sends = input_data_format.lower()
        # A reply is never an image, so a client that sends images asks for "raw".
        self._asks_for = (output_data_format or input_data_format).lower().replace("image", "raw")
        self._returns = (return_output_data_format or "").lower()

    def predict(self, data_input: Any = None) -> Any:
        """Returns the prediction. As in Konduit, a failure returns None; its cause goes to stderr."""
        inputs = data_input if isinstance(data_input, Mapping | list) else {"default": data_input}
        inputs = {} if data_input is None else inputs
        key = os.environ.get("HAIZEN_API_KEY")
        parts: dict[str, Any] = {"headers": {"Authorization": f"Bearer {key}"} if key else {}}
        if self._sends == "json":
            parts["content"], parts["headers"]["Content-Type"] = to_json(inputs), "application/json"
        else:
            parts["files"] = self._form(inputs)
        url = f"{self.url}/{self._asks_for}/{self._sends}"
        with (
            transport_to(url) as transport,
            exchange(transport, "POST", url, self.timeout, **parts) as response,
        ):
            data = response.read()
        try:
            if not response.is_success:
                raise ValueError(f"{response.status_code} {data.decode(errors='replace').strip()}")
            if not data.startswith(b"PK") or self._returns == "raw":
                return self._read(data)
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return {name: self._read(archive.read(name)) for name in archive.namelist()}
        except (ValueError, HaizenError) as error:
            print(f"konduit: no prediction: {error}", file=sys.stderr)
            return None

    def _form(self, inputs: Any) -> dict[str, tuple[str, bytes, str]]:
        return {name: (name, self._file(value), "application/octet-stream") for name, value in inputs.items()}

    def _file(self, value: Any) -> bytes:
        if hasattr(value, "read") or isinstance(value, bytes | bytearray):
            return bytes(value.read() if hasattr(value, "read") else value)
        if self._sends == "nd4j":
            return write_nd4j(np.asarray(value))
        if self._sends == "image":
            raise TypeError(f"an image is a file or its bytes; got a {type(value).__name__}")
        stream = io.BytesIO()
        if self._sends == "arrow":
            import pyarrow

            table = pyarrow.table(value)
            with pyarrow.ipc.new_file(stream, table.schema) as writer:
                writer.write_table(table)
        else:
            np.save(stream, np.asarray(value), allow_pickle=False)
        return stream.getvalue()

    def _read(self, data: bytes) -> Any:
        """Decodes a reply by its contents, since on some routes the server chooses the format."""
        if self._returns == "raw":
            return data
        if data.startswith(b"\x93NUMPY"):
            array = np.load(io.BytesIO(data), allow_pickle=False)
            return array.tolist() if self._returns == "json" else array
        if data.startswith(b"ARROW1"):
            import pyarrow

            return pyarrow.ipc.open_file(data).read_pandas()
        return json.loads(data) if data[:1] in (b"{", b"[") else read_nd4j(data)
