"""The `whisperq` command."""

import os
import signal
import sys

from . import _native


def script() -> str:
    """The installed command, which the start-up check on a GPU runs. `sys.executable` would only start Python."""
    import sysconfig

    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    paths = (os.path.join(folder, "whisperq") for folder in folders)
    return next(filter(os.path.isfile, paths), "whisperq")


def main() -> int:
    # Python's own handler would wait until the command has returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    own = os.path.abspath(sys.argv[0])
    return _native.run(["whisperq", *sys.argv[1:]], own if os.path.basename(own) == "whisperq" else script())
