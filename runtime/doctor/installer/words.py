"""What the install script says and runs, the same on Windows and on Linux."""

MARK = "Attention Router's install script"  # how an earlier one is recognised
FOR_WHOM = "This script sets up {} for the ComfyUI that uses this Python:"
LOOKING = "Looking at what is installed now. This can take a minute."
SET_ASIDE = "Move these to a backup: {}."
PROMISES = (
    "It never changes torch. It checks the result with the doctor.",
    "If anything fails, it puts back what was there.",
)
QUESTION = "Close ComfyUI first. Then type y and press Enter to go on: "
DOWNLOADING = "Downloading. Nothing is changed until everything has arrived and been checked."
CHECKING = "Checking with the doctor. This can take a few minutes."
DONE = "{} is installed and works. Start ComfyUI as usual: it needs no flag."
BACKUP = "The folders that it replaced are in {}. Delete that when you no longer need them."
NOT_INSTALLED = "Nothing was installed."
MOVED = "This script was made for another ComfyUI, or ComfyUI has moved. Make a new one."
BUSY = "This script is running in another window."
READ_ONLY = "Python's folder cannot be written to."
NOT_DOWNLOADED = (
    "The download failed, or a file did not match its published SHA-256: the lines above say which."
    " Check your connection and your free disk space."
)
MISMATCH = "{} is not the published file. Its SHA-256 is {}, and should be {}."
OVERTAKEN = "Your packages have changed since this script looked at them. Run it again."
NOT_MOVED = "A folder could not be moved ({}). Close ComfyUI, then run this script again."
INTERRUPTED = "An earlier run was cut off. That has to be undone first."
PUT_BACK = "It was not set up. The folders that it changed are back as they were."
LEFT = "An unfinished run was not undone, because these have changed since: {}."
LEFT_BY_OLDER = "A script from an earlier release was cut off, and cannot be undone safely."
STUCK = "Some folders could not be put back. Close ComfyUI, then run this script again."

WORK = "sage-download.tmp"  # in site-packages. It never holds anything of the user's
# In it: what to download, where anything is. Given one hash, pip wants one on each line of a file.
PACKAGES, UNVERIFIED, HEADERS = "packages.txt", "unverified.txt", "headers.txt"
DOWNLOAD = "import sys, urllib.request as r; r.urlretrieve(open(sys.argv[1]).read(), sys.argv[2])"
# --target and --no-deps keep pip away from everything that is installed.
PIP_OPTIONS = "--no-deps --only-binary :all: --no-compile --disable-pip-version-check"


def subject(triton_only: bool) -> str:
    return "Triton" if triton_only else "SageAttention"
