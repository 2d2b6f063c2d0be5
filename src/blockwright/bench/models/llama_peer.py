"""llama.cpp, through the programs that come with it."""

import json
import re
import shutil
import subprocess
from pathlib import Path


class LlamaCpp:
    """`folder` holds its programs. Without one, they must be on the PATH."""

    def __init__(self, file: Path, folder: Path | None, threads: int) -> None:
        self.name, self.file_bytes = f"llama.cpp {file.name}", file.stat().st_size
        self._file, self._folder, self._threads = file, folder, threads
        self._attention: dict[tuple[int, int, int], list[str]] = {}
        self._find("llama-bench")

    def _find(self, program: str) -> str:
        if found := shutil.which(program, path=self._folder):
            return found
        raise ValueError(f"{program} is not in {self._folder or 'the PATH'}; see --llama-cpp")

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        given = "-m", self._file, "-t", self._threads, *arguments
        command = [self._find(program), *map(str, given)]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if done.returncode:
            raise ValueError(f"{program} failed on {self._file}: {done.stderr.strip()[-300:]}")
        return done

    def time(self, prompt: int, new: int, depth: int) -> float:
        """The first call tries it with and without flash attention, and later ones the faster."""
        seconds = {}
        for flash in self._attention.get((prompt, new, depth), ["0", "1"]):
            options = "-p", prompt, "-n", new, "-d", depth, "-fa", flash, "-r", 1, "-o", "json"
            (record,) = json.loads(self._run("llama-bench", *options).stdout)
            seconds[flash] = record["avg_ns"] / 1e9
        self._attention[prompt, new, depth] = [min(seconds, key=seconds.__getitem__)]
        return float(min(seconds.values()))

    def perplexity(self, text: Path, window: int, windows: int) -> float:
        done = self._run("llama-perplexity", "-f", text, "-c", window, "--chunks", windows)
        if not (found := re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)):
            raise ValueError(f"llama-perplexity gave no figure: {done.stderr.strip()[-300:]}")
        return float(found[1])
