"""Put the repository's files outside docs/ on the MkDocs site, and point the pages' links at them.

The pages are written to be read in a checkout, where `../recipes/dpo.py` is a working link, but MkDocs knows only what
is under docs/. So the Markdown files at the root become pages, each other file that a page links to becomes a page
that shows its text, and links are rewritten to match. A link to a file that does not exist is left as it is, so that
MkDocs reports it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# By their paths on the site. MkDocs would take a README.md for the index, so that one gets another name.
ROOT_PAGES = {"overview.md": "README.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".sbatch": "bash"}
# The path in `[text](path#anchor)`. A URL has a colon, and so does not match.
LINK_PATH = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the root's pages, and a page for each other file outside docs/ that a page links to."""
    for site_path, path in ROOT_PAGES.items():
        files.append(File.generated(config, site_path, abs_src_path=str(ROOT / path)))
    for page in files.documentation_pages():
        for link in LINK_PATH.findall(page.content_string):
            path = _linked_file(page, link)
            if path is not None and _site_path(path) not in files.src_uris:
                files.append(File.generated(config, _site_path(path), content=_source_page(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Turn links between the repository's files into links between the site's pages."""
    if page.file.src_uri.startswith("source/"):
        return markdown  # code, in which `handlers[0](argument)` is no link

    def on_site(link: re.Match[str]) -> str:
        path = _linked_file(page.file, link[0])
        if path is None:
            return link[0]
        return posixpath.relpath(_site_path(path), posixpath.dirname(page.file.src_uri) or ".")

    return LINK_PATH.sub(on_site, markdown)


def _linked_file(page: File, link: str) -> str | None:
    """The path from the repository's root of the file that `link` names, or None if there is no such file."""
    page_path = ROOT_PAGES.get(page.src_uri, f"docs/{page.src_uri}")
    path = posixpath.normpath(posixpath.join(posixpath.dirname(page_path), link))
    is_in_repository = not path.startswith(("../", "/"))
    return path if is_in_repository and (ROOT / path).is_file() else None


def _site_path(path: str) -> str:
    """Where the site has the repository's file at `path`."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    for site_path, root_page in ROOT_PAGES.items():
        if path == root_page:
            return site_path
    return f"source/{path}.md"


def _source_page(path: str) -> str:
    """Markdown that shows a file, in a fence long enough to hold any fence inside it."""
    language = LANGUAGES.get(Path(path).suffix, "text")
    text = (ROOT / path).read_text(encoding="utf-8").rstrip()
    return f"# `{path}`\n\n`````{language}\n{text}\n`````\n"
