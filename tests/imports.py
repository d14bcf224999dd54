#!/usr/bin/env python3
"""Fails if Rust modules import each other in a circle: imports.py [SOURCE_FOLDER...]

Modules are compared with their siblings, each together with all that is below it. A name that a parent
only passes on counts for the module that defines it. Tests may import anything.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = "*/src", "bindings/*/src", "emulator/shim"
USE = re.compile(r"^ *(?:pub\S* )?use ([^;]+);", re.MULTILINE)
Name = tuple[str, ...]


def code_of(file: Path) -> str:
    text = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text(encoding="utf-8"))[0]
    return re.sub(r"//.*|pub\(in [\w:]+\)", "", text)


def names_in(tree: str) -> Iterator[Name]:
    """Gives each whole name in the tree of a `use`."""
    stems: list[Name] = [()]
    name: Name = ()
    for token in re.findall(r"\w+|[{},*]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            stems.append(stems[-1] + name)
        elif token in ",}" and name:
            yield stems[-1] + name
        if token == "}":
            stems.pop()
        name = () if token in "{}," else (*name, token)


def absolute(module: Name, name: Name) -> Name:
    if name[0] == "crate":
        return name[1:]
    while name[:1] == ("super",):
        module, name = module[:-1], name[1:]
    return module + tuple(part for part in name if part != "self")


def circles(folder: Path) -> Iterator[list[str]]:
    modules: dict[Name, str] = {}
    for file in folder.rglob("*.rs"):
        parts = file.relative_to(folder).with_suffix("").parts
        if "tests" not in parts:
            modules[() if parts in [("lib",), ("main",)] else parts] = code_of(file)
    imports: dict[Name, set[Name]] = defaultdict(set)
    passed_on: dict[Name, Name] = {}
    for module, code in modules.items():
        for tree in USE.findall(code):
            for name in names_in(tree):
                if name[0] in ("crate", "super", "self") or (*module, name[0]) in modules:
                    imports[module].add(absolute(module, name))
                    passed_on[(*module, name[-1])] = absolute(module, name)
        for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code)):
            imports[module].add(absolute(module, tuple(path.split("::"))))

    def origin(name: Name) -> Name:
        for length in range(1, len(name) + 1):
            if name[:length] not in modules:
                source = passed_on.get(name[:length], name[:length])
                return name[: length - 1] if source == name[:length] else origin(source + name[length:])
        return name

    graph: dict[str, set[str]] = defaultdict(set)
    for module, names in imports.items():
        for other in map(origin, names):
            depth = next(
                (at for at, pair in enumerate(zip(module, other, strict=False)) if pair[0] != pair[1]), None
            )
            if depth is not None:
                graph["::".join(module[: depth + 1])].add("::".join(other[: depth + 1]))
    while True:
        try:
            return graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield circle
            graph[circle[0]].remove(circle[1])


def main() -> None:
    folders = [Path(it) for it in sys.argv[1:]] or [it for pattern in FOLDERS for it in ROOT.glob(pattern)]
    found = [f"{folder}: {' → '.join(circle)}" for folder in folders for circle in circles(folder)]
    print(*found or [f"The imports of {len(folders)} crates run one way."], sep="\n")
    sys.exit(bool(found))


main()
