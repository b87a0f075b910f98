"""Print the oldest version of each dependency that pyproject.toml allows, as pip constraints."""

import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
project = pyproject["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["jpeg"]:
    name, floor = requirement.split(">=")
    print(f"{name}=={floor}")
