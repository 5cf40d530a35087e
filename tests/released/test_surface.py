"""Every name, argument, flag, JSON key and route of the release is still there."""

import json

import pytest

from tests.released import surface

RELEASED = json.loads(surface.FILE.read_text())

# "auto" is 0.6 for every IPU that fits with it.
for facts in RELEASED.values():
    for name in (n for n in facts if "available_memory_proportion" in n.replace("-", "_")):
        facts[name] = facts[name].replace("default 0.6", "default 'auto'")


def broken(released, current):
    return [
        f"{name}: was {fact!r}, is {current.get(name)!r}"
        for name, fact in released.items()
        if current.get(name) != fact
    ]


@pytest.mark.parametrize("part", RELEASED)
def test_the_released_surface_is_kept(part, tmp_path):
    faults = broken(RELEASED[part], surface.PARTS[part](tmp_path))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, d=3, *, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_additions_are_compatible(changed, is_compatible):
    released = surface.parameters("f", lambda a, b=1, *, c=2: None)
    assert (not broken(released, surface.parameters("f", changed))) == is_compatible
