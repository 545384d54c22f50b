"""Gazette's own programs, run with nothing of the caller's settings or credentials."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from newsreel.testing import EtcdProcess
from newsreel.testing.ports import free_port
from newsreel.testing.process import ServerProcess, answers_ok


def program(text):
    found = shutil.which(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text} is no program")
    return Path(found).absolute()


def _bare_environment(home):
    home.mkdir(parents=True, exist_ok=True)
    return {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/bin:/bin"}


class GazettesEtcd(EtcdProcess):
    def __init__(self, program, data):
        super().__init__(data)
        self._program = program

    def _command(self):
        return [str(self._program), *super()._command()[1:]]


class Gazette(ServerProcess):
    """A real broker. It listens on every interface, so run it in a private network."""

    def __init__(self, program, folder, etcd, env, name="gazette"):
        super().__init__(folder / f"{name}.log", env=env)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._home = folder / "home"
        self._words = [
            # It reads a gazette.ini from its working directory.
            *("env", "-C", str(self._home), str(program), "serve"),
            f"--broker.id={name}",
            "--broker.host=127.0.0.1",
            f"--broker.port={self.port}",
            f"--etcd.address={etcd}",
            f"--etcd.prefix=/{name}",
        ]

    def _command(self):
        return self._words

    def _environment(self):
        return _bare_environment(self._home) | self.env

    def is_ready(self):
        return answers_ok(f"{self.url}/debug/ready")


class Gazctl:
    """Calling it runs one command and returns its output. A failure raises, unless `fails`."""

    def __init__(self, program, folder, env):
        self._program = str(program)
        self.home = folder / "home"
        self._env = _bare_environment(self.home) | env
        self.log = ""

    def having(self, **env):
        """The same, with more variables. None removes one."""
        merged = {name: value for name, value in (self._env | env).items() if value is not None}
        return Gazctl(self._program, self.home.parent, merged)

    def start(self, *args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([self._program, *args], env=self._env, cwd=self.home, **pipes)

    def __call__(self, *args, input=b"", fails=False):
        with self.start(*args) as process:
            try:
                output, log = process.communicate(
                    input.encode() if isinstance(input, str) else input, timeout=120
                )
            except subprocess.TimeoutExpired:
                process.kill()
                raise AssertionError(f"gazctl {args} hung: {process.communicate()[1]}") from None
        self.log = log.decode(errors="replace")
        assert bool(process.returncode) == fails, f"gazctl {args}: {self.log}"
        return output

    def json(self, *args):
        """The values that a command prints with `-o json`."""
        text, values = self(*args, "-o", "json").decode().strip(), []
        while text:
            value, end = json.JSONDecoder().raw_decode(text)
            values.append(value)
            text = text[end:].lstrip()
        return values
