"""Finds PostgreSQL's server programs. As a script, it fails if they are missing."""

import os
import shutil
import sys
from pathlib import Path

#: Where Debian and Homebrew install the server's programs, which they leave off PATH.
BIN_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


def find_program(name):
    """Return the path of `name` beside the server, or None."""
    directories = [str(path) for pattern in BIN_PATTERNS for path in Path("/").glob(pattern)]
    search_path = os.pathsep.join([os.environ["PATH"], *sorted(directories, reverse=True)])
    server_path = shutil.which("postgres", path=search_path)
    return server_path and Path(server_path).resolve().with_name(name)


if __name__ == "__main__":
    sys.exit(find_program("initdb") is None)
