import json
from pathlib import Path

import pytest
from support.fuzz_targets import TARGETS

CORPUS = json.loads((Path(__file__).parents[2] / "fuzz/corpus.json").read_text())


@pytest.mark.parametrize("parser", TARGETS)
def test_the_corpus_violates_no_invariant(parser):
    assert len(CORPUS[parser]) > 5
    for text in CORPUS[parser]:
        TARGETS[parser](text.encode("latin-1"))
