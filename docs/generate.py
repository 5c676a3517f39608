"""Writes the reference in docs/api/ from the docstrings: `python docs/generate.py`.

It reads the source and imports none of it, so it needs no extra, and hints appear as they were
written. An alias, a constant or a field is described by the `#:` comment above it.
"""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
WIDTH = 88

#: The sections of the page on `bareloop`. A name goes where the longest prefix of its path is.
SECTIONS = {
    "Running turns": ["loop.core", "output", "loop.limits", "loop", "conversation.history"],
    "Clients": ["clients.opening.open_client", "clients.opening", "clients", "streaming"],
    "Tools": ["tools.definition.tool", "tools.definition", "tools", "conversation.waits", "agents"],
    "Plugins": ["plugins", "recall"],
    "Compaction": ["compaction"],
    "Stores": ["stores.opening", "stores", "serial"],
    "Runners": ["runner.local", "runner"],
    "Messages": ["conversation"],
    "Events": ["events"],
    "Errors": ["errors"],
    "Parts of your own": ["protocols", "loop.turn.Turn", "loop.control", "conversation.records"],
}

#: Users are handed these and never make one, so their constructors are left out.
HANDED_OUT = {"AcpContext", "Child", "EventStream", "McpTools", "SubmittedTurn", "SyncBridge"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A statement that binds `name`, in the module that has it."""

    name: str
    module: str
    node: ast.stmt

    @property
    def description(self) -> str:
        if isinstance(self.node, Function | ast.ClassDef):
            return ast.get_docstring(self.node) or ""
        above = "".join(source(self.module).splitlines(keepends=True)[: self.node.lineno - 1])
        comment = re.search(r"(^ *#: .*\n)*\Z", above, re.M)
        return " ".join(re.findall(r"#: (.*)", comment[0])) if comment else ""

    @property
    def decorators(self) -> str:
        return " ".join(map(ast.unparse, getattr(self.node, "decorator_list", ())))


@functools.cache
def source(module: str) -> str:
    path = ROOT.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


@functools.cache
def statements(module: str) -> list[ast.stmt]:
    """The module's own, and those under `if TYPE_CHECKING:`."""
    body = ast.parse(source(module)).body
    return [each for node in body for each in (node.body if isinstance(node, ast.If) else [node])]


def bound_name(node: ast.stmt) -> str:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(node, "name", "")


def find(module: str, name: str) -> Definition | None:
    for node in reversed(statements(module)):  # The last of several overloads has the docstring.
        if bound_name(node) == name:
            return Definition(name, module, node)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("bareloop"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(str(node.module), alias.name)
    return None


def public_modules() -> list[str]:
    def inside(package: str) -> list[str]:
        paths = sorted((ROOT / "bareloop" / package).glob("[a-z]*"))
        return [f"{package}.{p.stem}" for p in paths if p.suffix or (p / "__init__.py").exists()]

    names = ["testing", "adapters", *inside("adapters"), *inside("integrations")]
    return ["bareloop", *(f"bareloop.{name}" for name in names)]


def exports(module: str) -> list[Definition]:
    """What `__all__` names, or without it, the module's own functions and classes."""
    if listed := find(module, "__all__"):
        names = ast.literal_eval(listed.node.value)
    else:
        names = [getattr(node, "name", "_") for node in statements(module)]
    public = [name for name in names if not name.startswith("_")]
    return [find(module, name) or sys.exit(f"{module} does not define {name}") for name in public]


def bases(cls: Definition) -> list[Definition]:
    found = (find(cls.module, ast.unparse(base).split("[")[0]) for base in cls.node.bases)
    return [base for base in found if base and isinstance(base.node, ast.ClassDef)]


def members(cls: Definition, shown: dict[str, str]) -> dict[str, Definition]:
    """Its own, and those of the bases that have no entry."""
    found = {}
    for base in bases(cls):
        found |= {} if base.name in shown else members(base, shown)
    for node in cls.node.body:
        member = Definition(bound_name(node), cls.module, node)
        if ".setter" not in member.decorators:
            found[member.name] = member
    return found


def hint(node: ast.expr) -> str:
    return (
        str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node).replace("'", '"')
    )


def parameters(function: Definition) -> Iterator[str]:
    def one(arg: ast.arg, default: ast.expr | None = None, star: str = "") -> str:
        text = star + arg.arg + (f": {hint(arg.annotation)}" if arg.annotation else "")
        return text + (f" = {value(default, function)}" if default else "")

    args = function.node.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    for arg, default in zip(positional, defaults, strict=True):
        if arg.arg not in ("self", "cls"):
            yield one(arg, default)
            yield from ["/"] * (args.posonlyargs[-1:] == [arg])
    unpacked = args.kwarg and re.search(r"Unpack\[(\w+)\]", one(args.kwarg))
    if args.vararg or args.kwonlyargs or unpacked:
        yield one(args.vararg, star="*") if args.vararg else "*"
    yield from map(one, args.kwonlyargs, args.kw_defaults)
    if unpacked:
        for name, option in members(find(function.module, unpacked[1]), {}).items():
            yield from [f"{name}: {hint(option.node.annotation)} = ..."] if name else []
    elif args.kwarg:
        yield one(args.kwarg, star="**")


def value(node: ast.expr, where: Definition) -> str:
    """A default as it was written, with a constant's number in place of its name."""
    match node:
        case ast.Name(id=name) if name.isupper() and (constant := find(where.module, name)):
            return value(constant.node.value, constant)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return f"{value(left, where)} * {value(right, where)}"
        case ast.BinOp(left=ast.Constant(value=1), op=ast.LShift(), right=right):
            return f"2**{value(right, where)}"
        case ast.Constant(value=int(number)) if number >= 10_000:
            return f"{number:_}"
        case ast.Constant(value=str(text)):
            return f'"{text}"' if len(text) < WIDTH / 2 else "..."
    return hint(node)


def fields(cls: Definition) -> Iterator[tuple[str, bool]]:
    """The parameters that attrs makes of the class's own fields, and if each is keyword-only."""
    for node in cls.node.body:
        if not isinstance(node, ast.AnnAssign) or "ClassVar" in ast.unparse(node.annotation):
            continue
        options = {"default": node.value}
        if isinstance(node.value, ast.Call) and ast.unparse(node.value.func).endswith("field"):
            options = {keyword.arg: keyword.value for keyword in node.value.keywords}
        if "init" not in options:
            text = f"{bound_name(node).lstrip('_')}: {hint(node.annotation)}"
            if default := options.get("default"):
                text += f" = {value(default, cls)}"
            elif factory := options.get("factory"):
                text += f" = {ast.unparse(factory)}()"
            yield text, "kw_only" in options or "kw_only" in cls.decorators


def constructor(cls: Definition) -> list[str] | None:
    if init := members(cls, {}).get("__init__"):
        return list(parameters(init))
    if not re.search(r"\b(frozen|define)\b", cls.decorators):
        return None
    named = [text for text, keyword in fields(cls) if keyword]
    return [text for text, keyword in fields(cls) if not keyword] + ["*"] * bool(named) + named


def call(start: str, items: list[str], end: str = "") -> str:
    line = f"{start}({', '.join(items)}){end}"
    lines = [f"{start}(", *(f"    {item}," for item in items), f"){end}"]
    return line if len(line) <= WIDTH else "\n".join(lines)


def signature(function: Definition, name: str) -> str:
    """It is written as the function is used, with `await` or `async with`."""
    returns = hint(function.node.returns)
    start = "await " if isinstance(function.node, ast.AsyncFunctionDef) else ""
    manager = "Iterator|Generator" if "contextmanager" in function.decorators else "ContextManager"
    if block := re.fullmatch(rf'(?:Abstract)?(Async)?(?:{manager})\["?(.*?)"?]', returns):
        start, end = "async with " if block[1] else "with ", f" as {block[2]}"
    else:
        end = f" -> {returns}"
    return call(start + name, list(parameters(function)), re.sub(" (as|->) None$", "", end))


class Page:
    """One module's entries. `shown` gives each export's address."""

    def __init__(self, module: str, shown: dict[str, str]) -> None:
        self.module = module
        self.shown = shown

    def prose(self, text: str, *own: str) -> str:
        """Links each other export where it is first named."""
        seen = set(own)

        def link(match: re.Match[str]) -> str:
            if match[1] in seen or match[1] not in self.shown or not re.search("[A-Z_]", match[1]):
                return match[0]
            seen.add(match[1])
            return f"[{match[0]}]({self.shown[match[1]].removeprefix(file_name(self.module))})"

        return re.sub(r"`(\w+)`", link, text)

    def entry(self, export: Definition, level: str) -> Iterator[str]:
        name, node = export.name, export.node
        yield f"{level} {name}"
        if isinstance(node, ast.ClassDef):
            yield from self.class_entry(export)
            return
        if isinstance(node, Function):
            yield code(signature(export, name))
        elif isinstance(node, ast.AnnAssign) and "TypeAlias" not in ast.unparse(node.annotation):
            yield code(f"{name}: {ast.unparse(node.annotation)}")
        else:
            text = f"{name} = {value(node.value, export)}"
            yield code(text if len(text) <= WIDTH else text.replace(" | ", "\n    | "))
        yield self.prose(export.description, name)

    def class_entry(self, cls: Definition) -> Iterator[str]:
        inherits = " ".join(map(ast.unparse, cls.node.bases))
        found = [m for n, m in members(cls, self.shown).items() if re.match("[^_]|__call__", n)]
        made = constructor(cls) if self.can_be_made(cls) else None
        if made is not None:
            yield code(call(cls.name, made))
        kinds = [f"`{base.name}`" for base in bases(cls) if base.name in self.shown]
        kinds += ["`Protocol`"] * ("Protocol" in inherits)
        yield self.prose(cls.description, cls.name)
        yield self.prose(f"Bases: {', '.join(kinds)}.") if kinds else ""
        if "Enum" in inherits:
            yield "Values: " + ", ".join(f"`{value(m.node.value, m)}`" for m in found) + "."
        methods = [m for m in found if isinstance(m.node, Function) and "prop" not in m.decorators]
        items = []
        for member in found:
            kind = getattr(member.node, "annotation", getattr(member.node, "returns", None))
            if made is not None and not isinstance(member.node, Function):
                kind = None  # The constructor shows it.
            if member not in methods and (member.description or kind):
                label = member.name + (f": {hint(kind)}" if kind else "")
                text = self.prose(" ".join(member.description.split()), cls.name)
                items.append(f"- `{label}`" + (f": {text}" if text else ""))
        yield "\n".join(items)
        for method in methods:
            if method.description:  # The others are for bareloop to call.
                yield code(signature(method, f"{cls.name}.{method.name}"))
                yield self.prose(method.description, cls.name)

    def can_be_made(self, cls: Definition) -> bool:
        """Not if it takes a private class."""
        hints = re.findall(r"\b[A-Z]\w+", re.sub("=.*", "", "\n".join(constructor(cls) or [])))
        private = [find(cls.module, name) for name in hints if name not in self.shown]
        takes_one = any(each and isinstance(each.node, ast.ClassDef) for each in private)
        return cls.name not in HANDED_OUT and not takes_one

    def blocks(self) -> Iterator[str]:
        yield "<!-- Made from the docstrings by docs/generate.py. Edit those, and run it. -->"
        yield f"# Module {self.module}"
        yield self.prose(ast.get_docstring(ast.parse(source(self.module))) or "")
        groups = {"": exports(self.module)}
        if self.module == "bareloop":
            for export in sorted(groups.pop(""), key=place):
                groups.setdefault([*SECTIONS][place(export)[0]], []).append(export)
            yield " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in groups)
        for title, group in groups.items():
            if title:
                yield f"## {title}"
            else:  # What opens a thing comes before the thing.
                group.sort(key=lambda export: not isinstance(export.node, Function))
            for export in group:
                yield from self.entry(export, "###" if title else "##")


def place(export: Definition) -> tuple[int, int, str, int]:
    _, section, position = max(
        (len(prefix), section, position)
        for section, prefixes in enumerate(SECTIONS.values())
        for position, prefix in enumerate(prefixes)
        if f"{export.module}.{export.name}".startswith(f"bareloop.{prefix}")
    )
    return section, position, export.module, export.node.lineno


def code(text: str) -> str:
    return f"```py\n{text}\n```"


def file_name(module: str) -> str:
    return module.rpartition(".")[2] + ".md"


def addresses(module: str) -> dict[str, str]:
    """Where the names that `module` may mention are described. Its own win a clash."""
    return {
        export.name: f"{file_name(other)}#{export.name.lower()}"
        for other in [*reversed(public_modules()), module]
        for export in exports(other)
    }


def pages() -> dict[Path, str]:
    return {
        ROOT / "docs" / "api" / file_name(module): (
            "\n\n".join(filter(None, Page(module, addresses(module)).blocks())) + "\n"
        )
        for module in public_modules()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8", newline="\n")
