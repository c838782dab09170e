"""Print each dependency and extra of pyproject.toml, pinned to its lowest allowed version."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in project["dependencies"], *project["optional-dependencies"].values():
    print(*(requirement.replace(">=", "==") for requirement in requirements))
