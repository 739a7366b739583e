"""Every `sh` block in the manual runs as written. A `bash` block needs hardware or minutes."""

import re

import pytest
from support.doc_examples import PAGES, extract_blocks, run_script

SCRIPTS = {
    name: script
    for name, path in PAGES.items()
    if (script := "".join(extract_blocks(path.read_text("utf-8"), "sh")))
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_commands_of_a_page_run(name, tmp_path):
    run_script(SCRIPTS[name], tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_the_links_of_a_page_resolve(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
