"""A `warpline serve` on a free loopback port, for the scripts that need one."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOST = "127.0.0.1"


@dataclass
class LocalServer:
    process: subprocess.Popen
    port: int
    log: Callable[[], str]

    @contextlib.contextmanager
    def open(self, path: str, body: Json | None = None, timeout: float = 120) -> Iterator[http.client.HTTPResponse]:
        """The answer to a GET of `path`, or to a POST of `body`. Any status but 200 is an error."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=timeout)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"{path} gave {response.status}: {response.read().decode()}")
            yield response

    def call(self, path: str, body: Json | None = None) -> str:
        with self.open(path, body) as response:
            return response.read().decode()

    def counter(self, word: str) -> int:
        """The sum of the counters that have `word` in their name."""
        samples = re.findall(r"^(warpline_.*) (\S+)$", self.call("/metrics"), re.MULTILINE)
        return sum(int(float(value)) for name, value in samples if word in name)

    def notes(self) -> str:
        """The end of the log, less the line for each reply."""
        return "\n".join([line for line in self.log().splitlines() if " replied " not in line][-12:])


@contextlib.contextmanager
def serve(command: list[str], start_seconds: float = 300) -> Iterator[LocalServer]:
    """Runs the `serve` command for the length of the block, which starts when the model is ready."""
    command = [*command, f"--host={HOST}", "--port=0"]
    # The port is read from the log.
    env = os.environ | {"WARPLINE_LOG": "info"}
    with tempfile.NamedTemporaryFile() as stderr, subprocess.Popen(command, stderr=stderr, env=env) as process:
        server, deadline = LocalServer(process, 0, Path(stderr.name).read_text), time.monotonic() + start_seconds
        try:
            while not (ready := re.search(rf"serving .* at http://{HOST}:(\d+)\D", server.log())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.05)
            server.port = int(ready[1])
            yield server
        except Exception as error:
            raise RuntimeError(f"{error!r}; the server's log ends:\n{server.notes()}") from error
        finally:
            process.kill()
