"""What the install script says, the same on Windows and on Linux."""

MARK = "Attention Router's install script for SageAttention"  # how an earlier one is recognised
FOR_WHOM = "This script sets up SageAttention for the ComfyUI that uses this Python:"
PROMISES = (
    "It never changes torch. It checks the result with the doctor.",
    "If anything fails, it puts back what was there.",
)
QUESTION = "Close ComfyUI first. Then type y and press Enter to go on: "
DOWNLOADING = "Downloading. Nothing is changed until everything has arrived."
CHECKING = "Checking with the doctor. This can take a few minutes."
DONE = "SageAttention is installed and works. Start ComfyUI as usual: it needs no flag."
UNCHANGED = "Nothing was changed."
MOVED = "This script was made for another ComfyUI, or ComfyUI has moved. Make a new one."
READ_ONLY = "Python's folder cannot be written to."
NOT_DOWNLOADED = "The download failed. Check your connection and your free disk space."
IN_USE = "Some files are in use. Close ComfyUI, then run this script again."
INTERRUPTED = "An earlier run was cut off. When that is undone, run this script again."
PUT_BACK = "SageAttention was not set up. Everything is back as it was."
STUCK = "Some files could not be put back. Close ComfyUI, then run this script again."

DOWNLOAD = "import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])"
# --target and --no-deps keep pip away from everything that is installed.
PIP_OPTIONS = "--no-deps --only-binary :all: --no-compile --disable-pip-version-check"
