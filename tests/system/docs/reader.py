"""Does what a reader of a page would: saves its files, and types its commands and its Python."""

import collections
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from newsreel.programs.tools import find_program
from newsreel.testing.ports import free_port
from newsreel.testing.waiting import wait_until

_PORTS = re.compile(r"(?<=:)(?:80[89]\d|23[78]\d|9000)\b")
_PROGRAMS = {"curl": "curl", "etcd": "etcd>=3.4", "minio": "minio-server", "rclone": "rclone"}
# These change nothing, and a reader tries them again while a server is still starting.
_LOOKS = re.compile(r"curl -s |newsreel \w+ (list|fragments)\b")
_END = "\x1eEND "
_PYTHON = f"""
import json, sys, traceback
names = {{"__name__": "__main__"}}
for line in sys.stdin:
    try:
        exec(json.loads(line), names)
        print({_END!r}, 0, flush=True)
    except BaseException:
        traceback.print_exc(file=sys.stdout)
        print({_END!r}, 1, flush=True)
"""


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self._ports = collections.defaultdict(lambda: str(free_port()))
        self._tools = folder.with_name(f"{folder.name}-programs")
        self._tools.mkdir()
        self._errors = self._tools / "stderr"
        self._shell = self._start("bash")
        self._python = self._start(sys.executable, "-c", _PYTHON)

    def _start(self, *command):
        ours = "(?i)NEWSREEL_(?!CACHE|CONDA)|AWS_|.*_proxy$"
        env = {name: value for name, value in os.environ.items() if not re.match(ours, name)}
        env["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), str(self._tools), env["PATH"]]
        )
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
        # Servers whose page names no port must not take the usual ones either.
        env["NEWSREEL_LISTEN"] = self._here("127.0.0.1:8080")
        env["NEWSREEL_CONSUME_LISTEN"] = self._here("127.0.0.1:8090")
        with self._errors.open("a") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            return subprocess.Popen(
                command, cwd=self.folder, env=env, text=True, start_new_session=True, **pipes
            )

    def close(self):
        for process in (self._python, self._shell):
            os.killpg(process.pid, signal.SIGKILL)
            with process:
                pass

    def follow(self, example):
        if example.file_name:
            self.save(example.file_name, self._here(example.text))
        elif example.language == "python":
            self.python(example.text)
        else:
            assert example.language != "yaml", f"Name this file in its first line:\n{example.text}"
            for command, shown in example.commands():
                if shown.endswith("^C\n"):
                    self._interrupt(command, shown.removesuffix("^C\n"))
                else:
                    self.shell(command, shown)

    def save(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def _interrupt(self, command, shown):
        """With SIGTERM, since a shell's background job ignores Ctrl-C."""
        output = self._tools / "output"
        self.shell(f"> {output} 2>&1 {command.partition('  #')[0]} & running=$!")
        self.shell(f"cat {output}", shown, again=True)
        self.shell("kill $running; wait $running || true")

    def python(self, code):
        """A comment after a `print` is what it prints."""
        status, printed = self._ask(self._python, json.dumps(self._here(code)))
        assert status == 0, f"{code}\n{printed}"
        lines = iter(printed.splitlines())
        for promised in re.findall(r"print\(.*\)  # (.*)", code):
            assert promised in lines, f"{code}\ndid not print {promised}, but:\n{printed}"

    def shell(self, command, shown="", *, again=False):
        """Output is compared if any is shown, where ... stands for anything."""
        for name in _PROGRAMS.keys() & set(re.findall(r"(?m)^\w+", command)):
            if not (self._tools / name).exists():
                (self._tools / name).symlink_to(find_program(name, _PROGRAMS[name]))
        words = (re.escape(word) for word in self._here(shown).split())
        pattern = re.compile(r"\s+".join(words).replace(r"\.\.\.", ".*") or ".*", re.DOTALL)
        # The first command that fails ends the function, and with it the example.
        script = (
            f"example() {{\ntrap 'return $?' ERR\n{self._here(command)}\n}}\n"
            f"example < /dev/null; echo '{_END}' $?; trap - ERR"
        )
        last = None

        def is_as_shown():
            nonlocal last
            status, printed = last = self._ask(self._shell, script)
            return status == 0 and pattern.fullmatch(printed.strip())

        try:
            wait_until(is_as_shown, 90 if again or _LOOKS.match(command) else 0)
        except TimeoutError:
            errors = self._errors.read_text()[-2000:]
            raise AssertionError(f"$ {command}\n{shown}gave {last}\n{errors}") from None

    def _here(self, text):
        """With free ports in place of the page's."""
        return _PORTS.sub(lambda port: self._ports[port[0]], text)

    @staticmethod
    def _ask(process, text):
        print(text, file=process.stdin, flush=True)
        printed = ""
        while _END not in printed:
            line = process.stdout.readline()
            assert line, f"the reader's process ended:\n{printed}"
            printed += line
        printed, _, status = printed.partition(_END)
        return int(status), printed
