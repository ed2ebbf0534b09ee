"""The pages of the manual, and the docstrings of the public names."""

import inspect
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
API = runpy.run_path(str(ROOT / "scripts/programs/api.py"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = {"README.md": ROOT / "README.md"} | {
    path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))
}
PUBLIC = {f"{module.__name__}.{name}": value for module in API["MODULES"] for name, value in API["entries"](module)}


def docstring(value):
    return inspect.cleandoc(value.__doc__ or "")
