"""Sizes in bytes, as users type them."""

import re


def parse_size(size: float | str, name: str) -> int:
    text = f"{size:f}" if isinstance(size, float) else str(size)
    if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise ValueError(f"{name} is a positive number of bytes, or text such as '500MB', not {size!r}.")
