"""A command that runs in a pod, as a file: writing feeds its standard input, and reading takes its standard output."""

import io
import json
import select
from typing import Any

from websocket import ABNF, WebSocket, WebSocketException

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)  # a frame's first byte, in Kubernetes' protocol
_SILENT_SECONDS = 600  # the pod's end is silent while it lists a large folder, or writes it to disk


class RemoteProcess(io.RawIOBase):
    """It holds one frame at a time, where the library's own reader would keep all of a model's weights in memory."""

    def __init__(self, connection: WebSocket) -> None:
        self._connection = connection
        connection.settimeout(_SILENT_SECONDS)
        self._received = {_STDOUT: bytearray(), _STDERR: bytearray(), _STATUS: bytearray()}
        self._is_over = False
        self.transferred = 0  # bytes, in either direction

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        output = self._received[_STDOUT]
        while not output and not self._is_over:
            self._receive()
        count = min(len(buffer), len(output))
        buffer[:count] = output[:count]
        del output[:count]
        self.count(count)
        return count

    def write(self, data: Any) -> int:
        while not self._is_over and select.select([self._connection], [], [], 0)[0]:
            self._receive()
        if self._is_over or self._received[_STDERR]:  # a reader that complains has given up
            raise BrokenPipeError
        try:
            self._connection.send_binary(bytes([_STDIN]) + data)
        except (OSError, WebSocketException) as error:
            raise BrokenPipeError from error
        self.count(len(data))
        return len(data)

    def count(self, transferred: int) -> None:
        self.transferred += transferred

    def wait(self) -> tuple[bool, list[str]]:
        """Wait for the command's end. Return whether it succeeded, and the lines of its standard error."""
        while not self._is_over:
            self._receive()
        status = json.loads(self._received[_STATUS] or "{}")
        return status.get("status") == "Success", self._received[_STDERR].decode(errors="replace").splitlines()

    def close(self) -> None:
        self._connection.shutdown()
        super().close()

    def _receive(self) -> None:
        try:
            opcode, data = self._connection.recv_data(control_frame=True)
        except (OSError, WebSocketException):
            opcode, data = ABNF.OPCODE_CLOSE, b""
        if opcode == ABNF.OPCODE_CLOSE:
            self._is_over = True
        elif opcode == ABNF.OPCODE_BINARY and data and data[0] in self._received:
            self._received[data[0]] += data[1:]
