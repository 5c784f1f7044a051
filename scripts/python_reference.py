# SPDX-License-Identifier: Apache-2.0
"""Write docs/python-reference.md from the docstrings of the kvshm package.

It fails if a public name, field or argument has no description. It reads the source with griffe,
so it needs no built library. scripts/lint installs griffe in build/linters, and runs --check.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

TOP = Path(__file__).resolve().parents[1]
PAGE = TOP / "docs/python-reference.md"
COMMAND = "build/linters/bin/python scripts/python_reference.py"

# The page has one chapter for each module that defines public classes or functions.
CHAPTERS = {
    "leader": "The leader",
    "sched": "The scheduler",
    "worker": "Ranks",
    "aio": "asyncio",
    "arrays": "Device arrays",
    "options": "Options and layout",
    "model": "Models",
    "records": "Results",
    "store": "The store's client",
    "store_server": "Running a store",
    "connector": "Connectors",
    "events": "KV events",
    "launch": "The launcher",
    "inspector": "The inspector",
    "errors": "Exceptions",
}


def one_line(text: str) -> str:
    return " ".join(text.split())


def code(value: object) -> str:
    return "" if value is None else f"`{value}`"


def docstring_of(item: griffe.Object) -> griffe.Docstring:
    if not item.docstring:
        sys.exit(f"{item.path} has no docstring")
    return item.docstring


def table(headings: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Yield a Markdown table without its empty columns, or nothing if there are no rows."""
    used = [i for i in range(len(headings)) if any(row[i] for row in rows)]
    if used:
        yield "\n".join(
            "| " + " | ".join(one_line(row[i]).replace("|", r"\|") for i in used) + " |"
            for row in (headings, ["---"] * len(headings), *rows)
        )


def arguments_of(function: griffe.Function) -> list[griffe.Parameter]:
    return [argument for argument in function.parameters if argument.name not in ("self", "cls")]


def name_of(argument: griffe.Parameter) -> str:
    return "**" * (argument.kind is griffe.ParameterKind.var_keyword) + argument.name


def signature(name: str, function: griffe.Function) -> str:
    words: list[str] = []
    for argument in arguments_of(function):
        if argument.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        has_default = argument.default is not None and not name_of(argument).startswith("**")
        default = f" = {argument.default}" if has_default else ""
        words.append(f"{name_of(argument)}: {argument.annotation}{default}")
    result = "" if function.name == "__init__" else f" -> {function.returns}"
    if "classmethod" in function.labels and function.parent:
        name = f"{function.parent.name}.{name}"
    if "async" in function.labels:
        name = f"await {name}"
    line = f"{name}({', '.join(words)}){result}"
    if len(line) > 100:
        line = f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){result}"
    return f"```py\n{line}\n```"


def prose(item: griffe.Object, function: griffe.Function | None = None) -> Iterator[str]:
    """Yield the item's docstring as Markdown, and check it against the function's arguments."""
    described = []
    for section in docstring_of(item).parse("google", warnings=False):
        if isinstance(section, griffe.DocstringSectionParameters):
            described = [argument.name for argument in section.value]
            rows = [[code(argument.name), argument.description] for argument in section.value]
            yield from table(["Argument", "Meaning"], rows)
        elif isinstance(section, griffe.DocstringSectionRaises):
            rows = [[code(error.annotation), error.description] for error in section.value]
            yield from table(["Raises", "When"], rows)
        elif isinstance(section, griffe.DocstringSectionReturns):
            result = one_line(" ".join(line.description for line in section.value))
            yield textwrap.fill(f"**Returns:** {result}", 100)
        else:
            yield section.value
    if function and described != list(map(name_of, arguments_of(function))):
        sys.exit(f"the Args of {item.path} must describe each of its arguments, in order")


def describe_function(name: str, function: griffe.Function, heading: str) -> Iterator[str]:
    yield f"{heading} {name}"
    yield signature(function.name, function)
    yield from prose(function, function)


def describe_class(kind: griffe.Class) -> Iterator[str]:
    yield f"### {kind.name}"
    is_record = "dataclass" in kind.labels or "NamedTuple" in map(str, kind.bases)
    # Users construct a subclass of Handle with arguments. Records take their fields.
    constructor = kind.functions["__init__"] if "Handle" in map(str, kind.bases) else None
    if constructor:
        yield signature(kind.name, constructor)
    elif "dataclass" in kind.labels:
        by_keyword = any("kw_only=True" in str(decorator.value) for decorator in kind.decorators)
        yield f"*A frozen dataclass{' with keyword-only fields' * by_keyword}.*"
    elif bases := [base for base in kind.bases if str(base) != "Watched"]:  # That one is private.
        yield f"*Based on {' and '.join(map(code, bases))}.*"
    yield from prose(kind, constructor)

    members = {**kind.members, **(kind.inherited_members if constructor else {})}
    public = [resolve(member) for name, member in members.items() if not name.startswith("_")]
    rows = [
        [
            code(field.name),
            code(field.annotation),
            code(field.value if is_record else None),
            docstring_of(field).value,
        ]
        for field in public
        # Each exception overrides Error.status, which is described there.
        if isinstance(field, griffe.Attribute) and "Error" not in map(str, kind.bases)
    ]
    yield from table(["Name", "Type", "Default", "Meaning"], rows)
    for method in public:
        if isinstance(method, griffe.Function):
            yield from describe_function(f"{kind.name}.{method.name}", method, "####")


def resolve(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def link(title: str) -> str:
    return f"[{title}](#{re.sub(r'[^a-z0-9_-]', '', title.lower().replace(' ', '-'))})"


def describe_package() -> Iterator[str]:
    package = resolve(griffe.load("kvshm", search_paths=[TOP / "python"], allow_inspection=False))
    public = [resolve(member) for member in package.members.values() if member.is_exported]
    constants = [item for item in public if isinstance(item, griffe.Attribute)]
    chapters: dict[str, list[griffe.Object]] = {title: [] for title in CHAPTERS.values()}
    for item in sorted(public, key=lambda item: item.lineno or 0):
        if item not in constants:
            chapters[CHAPTERS[item.module.name]].append(item)

    yield "# Python reference"
    yield f"<!-- Generated from the docstrings. To update it, run: {COMMAND} -->"
    yield "[The Python package](python.md) shows how to install and use it."
    yield from prose(package)
    contents = [
        [link(title), ", ".join(link(item.name) for item in items)]
        for title, items in chapters.items()
    ]
    contents.append([link("Constants and types"), ", ".join(code(c.name) for c in constants)])
    yield from table(["Chapter", "Names"], contents)

    for title, items in chapters.items():
        yield f"## {title}"
        for item in items:
            if isinstance(item, griffe.Class):
                yield from describe_class(item)
            elif isinstance(item, griffe.Function):
                yield from describe_function(item.name, item, "###")

    yield "## Constants and types"
    yield from table(
        ["Name", "Meaning"], [[code(c.name), docstring_of(c).value] for c in constants]
    )
    yield (
        "In signatures, `Data` is any object with the buffer protocol, such as `bytes` or an\n"
        "`array.array`. `Command` is a sequence of strings or paths. `KeyBatch` and `Objects` are\n"
        "described under [Store](#store)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    args = parser.parse_args()
    page = "\n\n".join(describe_package()) + "\n"
    if not args.check:
        PAGE.write_text(page)
    elif PAGE.read_text() != page:
        sys.exit(f"{PAGE.relative_to(TOP)} is stale; run: {COMMAND}")


if __name__ == "__main__":
    main()
