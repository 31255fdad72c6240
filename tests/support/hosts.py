"""Clones the ComfyUI that the host tests run on. It needs only Python and git."""

import os
import subprocess
import tempfile
from pathlib import Path

ADDRESS = "https://github.com/Comfy-Org/ComfyUI"
VERSION, COMMIT = "0.33.0", "0f1fa67ad8a68b62c65ebc97a7bf485df2459c3a"
CLONE_SECONDS = 600


class CannotClone(Exception):
    pass


def cache():
    return Path.home() / ".cache" / "attention-router" / "hosts"


def clone():
    """The folder appears only when it is whole, so a cut-off clone is never tested on."""
    address, folder = os.environ.get("COMFYUI_URL") or ADDRESS, cache() / VERSION
    source = Path(address).resolve() if Path(address).exists() else address
    print(f"Cloning ComfyUI {VERSION} from {address} into {folder}.", flush=True)
    try:
        cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache().parent) as scratch:
            partial = Path(scratch, VERSION)
            _git(scratch, "init", "--quiet", partial)
            _git(partial, "fetch", "--quiet", "--depth", "1", "--", source, COMMIT)
            _git(partial, "checkout", "--quiet", COMMIT)
            partial.rename(folder)
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotClone(
            f"ComfyUI could not be cloned from {address}, so the tests that need it are skipped.\n"
            f"The cause: {str(getattr(error, 'stderr', None) or error).strip()}\n"
            "Set COMFYUI_URL to another address of its repository, or COMFYUI_PATH to a checkout."
        ) from error
    return folder


def _git(folder, *words):
    subprocess.run(
        ["git", *map(str, words)],
        cwd=folder,
        env={**os.environ, "GIT_TERMINAL_PROMPT": "0"},
        check=True,
        capture_output=True,
        errors="replace",
        timeout=CLONE_SECONDS,
    )
