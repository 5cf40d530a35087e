"""Follows a page as its reader would: in one folder, with one shell and one Python session.

Python and `ipu-bridge` start as forks of one interpreter that has done the slow imports.
"""

import argparse
import multiprocessing
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.manual import children

ROOT = Path(__file__).parents[2]
FORKS = multiprocessing.get_context("forkserver")
TIMEOUT = 900
_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):(\d+)")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)


class Reader:
    def __init__(self, folder, downloads=False):
        self.folder, self.log = folder, folder / ".log"
        self.log.touch()
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **({} if downloads else {"HF_HUB_OFFLINE": "1"}),
        }
        self._processes, self._session = [], None
        self._servers, self._ports = {}, {}  # both by the port that the page names

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                if self._session:
                    self._session.send(None)
                for port in list(self._servers):
                    self._stop(port)
        finally:
            for process in self._processes:
                process.join(0 if failure else 10)
                process.kill()

    def follow(self, block):
        if block.language == "python":
            self._python(block)
        else:
            for command in _commands(block.code):
                self.shell(command)

    def shell(self, command):
        command = self._with_real_ports(command)
        plain = _plain(command)
        words = self._bash(f"printf '%s\\0' {plain}") if plain else []
        environment = dict(self.environment)
        while words and _ASSIGNMENT.fullmatch(words[0]):
            name, _, value = words.pop(0).partition("=")
            environment[name] = value
        if words[:2] == ["ipu-bridge", "serve"]:
            self._serve(words, environment)
        elif words[:1] == ["ipu-bridge"] or (words[:1] == ["python"] and words[1].endswith(".py")):
            process = self._fork(children.command, environment, words)
            process.join(TIMEOUT)
            self._expect(process.exitcode == 0, command)
        else:
            assert "ipu-bridge serve" not in command, f"A server needs its own line: {command}"
            variables = self._bash(f"{{ {command}\n}} >&2\nenv -0")
            self.environment = dict(variable.split("=", 1) for variable in variables)

    def _python(self, block):
        if not self._session:
            self._session, theirs = FORKS.Pipe()
            with theirs:
                self._fork(children.interpret, self.environment, theirs)
        # A file lets Paddle and torch read the source, and gives tracebacks the page's lines.
        path = self.folder / f"block_{block.line}.py"
        path.write_text("\n" * (block.line - 1) + self._with_real_ports(block.code))
        self._session.send((path, self.environment))
        passed = self._session.poll(TIMEOUT) and self._session.recv()
        self._expect(passed, f"The block at line {block.line}")

    def _serve(self, words, environment):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--port", default="8000")
        parser.add_argument("--grpc-port")
        written, rest = parser.parse_known_args(words)
        self._stop(written.port)
        with socket.socket() as first, socket.socket() as second:
            for flag, port, free in (
                ("--port", written.port, first),
                ("--grpc-port", written.grpc_port, second),
            ):
                if port:
                    free.bind(("127.0.0.1", 0))
                    self._ports[port] = free.getsockname()[1]
                    rest.append(f"{flag}={self._ports[port]}")
        start, deadline = self.log.stat().st_size, time.monotonic() + TIMEOUT
        server = self._fork(children.command, environment, [*rest, "--host=127.0.0.1"])
        self._servers[written.port] = server
        while f":{self._ports[written.port]}".encode() not in self.log.read_bytes()[start:]:
            server.join(0.02)
            self._expect(server.is_alive() and time.monotonic() < deadline, shlex.join(words))

    def _stop(self, port):
        if server := self._servers.pop(port, None):
            server.terminate()
            server.join(TIMEOUT)
            self._expect(server.exitcode == 0, f"Stopping the server of port {port}")

    def _with_real_ports(self, code):
        def real(match):
            assert match[2] in self._ports, f"The page has started no server at {match[0]}."
            return f"{match[1]}:{self._ports[match[2]]}"

        return _ADDRESS.sub(real, code)

    def _fork(self, target, environment, argument):
        process = FORKS.Process(target=target, args=(self.folder, environment, self.log, argument))
        process.start()
        self._processes.append(process)
        return process

    def _bash(self, script):
        """The words that the script prints, each ended by a zero byte."""
        with self.log.open("a") as log:
            done = subprocess.run(
                ["bash", "-e", "-o", "pipefail", "-c", script],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                timeout=TIMEOUT,
            )
        self._expect(done.returncode == 0, script)
        return done.stdout.split("\0")[:-1]

    def _expect(self, passed, what):
        assert passed, f"{what} failed:\n{self.log.read_text(errors='replace')[-4000:]}"


def _commands(script):
    """Splits a script wherever bash finds the lines so far complete."""
    command = ""
    for line in script.splitlines(keepends=True):
        if not command and line.strip()[:1] in ("", "#"):
            continue
        command += line
        check = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
        if not line.endswith("\\\n") and not check.stderr:
            yield command.strip()
            command = ""
    assert not command, f"This command does not end: {command}"


def _plain(command):
    """The command without a final `&`, or None if it has a pipe, a redirection or the like."""
    command = re.sub(r"\s&\s*(#.*)?$", "", command)
    unquoted = re.sub(r"""'[^']*'|"(\\.|[^"\\])*"|\s#.*""", "", command)
    return None if re.search(r"[|&;<>()`\n]", unquoted.replace("\\\n", "")) else command
