"""The result of a check."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from hfvision.errors import printable
from hfvision.formats.records.findings import Finding

SHOWN_OF_A_KIND = 10


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. Printing it shows up to ten findings of each kind.

    Attributes:
        findings: All errors and warnings.
        images: The number of images in each split.
        strict: Whether warnings fail the check too.
    """

    findings: tuple[Finding, ...]
    images: dict[str, int]
    strict: bool

    @property
    def errors(self) -> list[Finding]:
        """The faults that stop a build, or lose an annotation."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        """The findings about data that is readable but suspect."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether there is no error and, in a strict check, no warning."""
        return not (self.findings if self.strict else self.errors)

    def to_dict(self) -> dict[str, Any]:
        """Return `ok`, `images`, `errors` and `warnings` as plain values, as `hfvision check --json` prints them."""
        errors, warnings = ([asdict(finding) for finding in found] for found in (self.errors, self.warnings))
        return {"ok": self.ok, "images": self.images, "errors": errors, "warnings": warnings}

    def __repr__(self) -> str:
        return as_text(self, SHOWN_OF_A_KIND)


def as_text(report: Report, most: int | None) -> str:
    """Format a report, with at most `most` findings of each kind."""
    groups, lines = defaultdict(list), []
    for finding in (*report.errors, *report.warnings):
        groups[finding.severity, finding.kind].append(finding.message)
    for (severity, kind), messages in groups.items():
        shown = messages[:most]
        lines += [f"{severity.capitalize()}: {kind.replace('_', ' ')} ({len(messages)})"]
        lines += [f"  {printable(message)}" for message in shown]
        if len(shown) < len(messages):
            lines.append(f"  ... and {len(messages) - len(shown)} more, which --all shows.")
    counts = ", ".join(f"{split} {count}" for split, count in report.images.items()) or "none"
    return "\n".join([*lines, f"{len(report.errors)} error(s), {len(report.warnings)} warning(s). Images: {counts}."])
