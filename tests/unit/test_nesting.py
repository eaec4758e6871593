"""JSON that is too deep for the parser is cut, and nothing else of it changes."""

import json
import random

import orjson
import pytest

from kthena.k8s.nesting import CUT_DEPTH, is_cut, load_cut, pack_cut


def depth_and_end(value):
    depth = 0
    while isinstance(value, dict | list):
        depth, value = depth + 1, next(iter(value.values())) if isinstance(value, dict) else value[0]
    return depth, value


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("depth", [CUT_DEPTH, 300, 9000])
def test_only_the_deep_part_is_cut(seed, depth):
    rng = random.Random(seed)

    def awkward():
        return "".join(rng.choices('"\\{}[]é,', k=8))

    layers = [rng.choice([("[", "]"), (f"{{{json.dumps(awkward())}:", "}")]) for _ in range(depth)]
    deep = "".join(start for start, _ in layers) + "1" + "".join(end for _, end in reversed(layers))
    before, after = awkward(), {awkward(): [awkward()]}
    text = f'{{"before":{json.dumps(before)},"one":{deep},"two":{deep},"after":{json.dumps(after)}}}'

    packed = pack_cut(load_cut(text.encode()))

    found = orjson.loads(packed)
    assert (found["before"], found["after"], found["one"]) == (before, after, found["two"])
    assert is_cut(packed) == (depth > CUT_DEPTH) == (depth_and_end(found["one"]) != (depth, 1))


def test_text_that_is_not_json_is_still_refused():
    with pytest.raises(orjson.JSONDecodeError):
        load_cut(b'{"a": [1, 2')


@pytest.mark.parametrize("bad", [rb'"\ud800"', b'"\xff"'])
def test_text_that_is_not_unicode_is_cut_too(bad):
    found = load_cut(b'{"a": %s, %s: 1, "b": "\\ud83d\\ude00 \xc3\xa9"}' % (bad, bad))

    assert is_cut(pack_cut(found)) and len(found) == 3 and found["b"] == "\U0001f600 é"
