"""A line of api.txt is changed or taken out only with an upgrade step in CHANGELOG.md: programs rely on it."""

import runpy
from pathlib import Path

API = runpy.run_path(str(Path(__file__).parents[2] / "scripts/programs/api.py"))


def test_every_promised_name_parameter_and_flag_is_still_there():
    """A parameter that was required may gain a default."""
    kept = API["promises"]()
    kept |= {line.partition("=")[0] + ")" for line in kept if "=" in line}
    assert sorted(set(API["PROMISED"].read_text().splitlines()) - kept) == []


def test_nothing_becomes_public_by_accident():
    remedy = "If this is meant, run: python scripts/programs/api.py"
    assert sorted(API["promises"]() - set(API["PROMISED"].read_text().splitlines())) == [], remedy
