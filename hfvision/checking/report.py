"""The result of a check."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from hfvision.errors import printable
from hfvision.formats.records.findings import Finding

SHOWN_OF_A_KIND = 10


@dataclass(frozen=True, repr=False)
class Report:
    """`images` has the number of images of each split. Printing it gives the findings, grouped by their kind."""

    findings: tuple[Finding, ...]
    images: dict[str, int]
    strict: bool

    @property
    def errors(self) -> list[Finding]:
        """The faults that stop a build, or lose an annotation."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        """What is suspect, but can be read."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether there is no error and, in a strict check, no warning."""
        return not (self.findings if self.strict else self.errors)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as `hfvision check --json` prints them."""
        errors, warnings = ([asdict(finding) for finding in found] for found in (self.errors, self.warnings))
        return {"ok": self.ok, "images": self.images, "errors": errors, "warnings": warnings}

    def __repr__(self) -> str:
        return as_text(self, SHOWN_OF_A_KIND)


def as_text(report: Report, most: int | None) -> str:
    """With at most so many findings of each kind."""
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
