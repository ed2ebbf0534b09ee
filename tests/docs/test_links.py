import re

from tests.docs.pages import FENCE, PAGES


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES.values() for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert not broken
