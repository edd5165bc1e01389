"""Start the local model for as long as a command runs: python local_model.py COMMAND...

The command finds the server's address in LOCAL_MODEL_URL. The model's packages get an environment of their own.
"""

import os
import socket
import subprocess
import sys
import time
import urllib.request
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stopline", "local-model")


@contextmanager
def local_model() -> Iterator[str]:
    """Yield the base URL of a running server."""
    python = install()
    if not any(CACHE.glob("*.gguf")):
        say(f"Downloading SmolLM2-1.7B-Instruct (3.4 GB) from huggingface.co. 1.8 GB of it stays in {CACHE}.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    say("Starting the local model, which takes about 3 GB of memory ...")
    command = [python, HERE / "serve.py", CACHE, str(port)]
    quiet = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=quiet) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    sys.exit(f"The local model did not start. See above, and {CACHE / 'server.log'}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def install() -> Path:
    environment, wanted = CACHE / "venv", (HERE / "requirements.txt").read_text()
    python, installed = environment / "bin" / "python", environment / "requirements.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        say(f"Installing llama.cpp (xllamacpp) and a weight converter from PyPI into {environment} ...")
        venv.create(environment, with_pip=True, clear=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / "requirements.txt"], check=True)
        installed.write_text(wanted)
    return python


def is_healthy(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/health", timeout=2):
            return True
    except OSError:
        return False


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    with local_model() as url:
        sys.exit(subprocess.run(sys.argv[1:], env={**os.environ, "LOCAL_MODEL_URL": url}).returncode)
