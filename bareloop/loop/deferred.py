"""Tools with `defer=True`: they stay out of requests until the model has found them.

The loop adds this plugin, inside all others, to a turn that has such a tool. Users' `model` hooks
so see every tool, and one that they withhold cannot be found either. What was found is a `State`,
which is why it lasts through compactions and restarts, and follows a rewind.
"""

import contextlib
import math
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from attrs import Factory, define, evolve

from bareloop.conversation.records import Record, StateChanged
from bareloop.plugins import Plugin
from bareloop.protocols import Ask, Reply, Request, ToolSpec
from bareloop.tools.definition import Tool, tool
from bareloop.tools.execution import CallContext
from bareloop.tools.state import State, dump_state

_FOUND_AT_ONCE = 5
_TOPICS = 40
_QUERY_WORDS = 200
_FILLER_WORDS = (
    "a about all an and any are as at be by can do does for from has have how i in into is it its "
    "me my need of on or our some that the their them there this to tool us want we what which "
    "with you your been he her his one out she they up was were when where while who why"
)
_FILLERS = frozenset(_FILLER_WORDS.split())
# On each line are words that tools and requests use for one action or thing.
_SYNONYMS = """\
create make new add open start write
get read fetch retrieve show see view look inspect describe
list show enumerate browse
search find look query locate
update edit change modify set alter rename
delete remove erase drop discard trash rid
send post tell notify announce say message
run execute invoke launch trigger
stop cancel terminate kill abort end close
undo revert restore rollback recover
share grant let allow permit access permission
copy duplicate clone fork
download export save
upload import attach
reserve book schedule
reply answer respond comment
user person people member colleague coworker teammate someone
issue bug ticket task problem
error exception failure crash
email mail inbox
meeting event appointment
image picture photo screenshot
folder directory
repository repo
database db sql
payment charge money pay
url link address website site
previous earlier old last history
"""


@define
class DeferredToolsState:
    #: In the order of finding, so that a new one changes only the end of the list of tools.
    found: list[str] = Factory(list)
    #: Those that hooks left out of the last request. A search may run after a restart.
    withheld: list[str] = Factory(list)


@tool(effect="read", on_crash="retry")
def find_tools(
    query: Annotated[str, "What the tool should do, in a few words and their synonyms."],
    state: State[DeferredToolsState],
    context: CallContext,
) -> str:
    """Search for a tool that you do not have yet. Those found can be called in your next reply."""
    tools = context.rounds.tools.values()
    specs = [each.spec for each in tools if each.defer and each.name not in state.withheld]
    if not (found := rank(query, specs)[:_FOUND_AT_ONCE]):
        # A need may share no word with its tool, and the model can still tell it by its name.
        names = ", ".join([spec.name for spec in specs])
        return f"No tool matches. To load one of these, search for its name: {names}"
    state.found += [spec.name for spec in found if spec.name not in state.found]
    lines = [f"- {spec.name}: {' '.join(spec.description.split())[:200]}" for spec in found]
    return "\n".join(["You can now call these. If none fits, search for * to list all.", *lines])


class DeferredTools(Plugin):
    inheritable = is_guard = False

    def __init__(self, record: Callable[[Record], object]) -> None:
        self._record = record
        self._finder: tuple[list[str], ToolSpec] = [], find_tools.spec  # And the tools it is for.

    def extra_tools(self) -> Sequence[Tool]:
        return [find_tools]

    async def model(self, request: Request, ask: Ask) -> Reply:
        if request.aside:
            return await ask(request)
        state, deferred = ask.state(DeferredToolsState), [t.name for t in ask.tools if t.defer]
        offered = {spec.name: spec for spec in request.tools}
        findable = {name: offered.pop(name) for name in deferred if name in offered}
        if (withheld := [name for name in deferred if name not in findable]) != state.withheld:
            changed = evolve(state, withheld=withheld)
            self._record(StateChanged(DeferredToolsState.__name__, dump_state(changed)))
        if find_tools.name in offered:
            offered[find_tools.name] = self._finder_for(list(findable))
        forced = [request.tool_choice.name] if isinstance(request.tool_choice, ToolSpec) else []
        offered |= {name: findable[name] for name in [*state.found, *forced] if name in findable}
        return await ask(evolve(request, tools=tuple(offered.values())))

    def _finder_for(self, names: list[str]) -> ToolSpec:
        """A model searches only for what it believes is there, so it is told the topics."""
        if names != self._finder[0]:
            counts = Counter([word for name in names for word in _words(name) if word.isalpha()])
            topics = ", ".join([word for word, _ in counts.most_common(_TOPICS)])
            text = f"{find_tools.spec.description} There are {len(names)}, about: {topics}."
            self._finder = names, evolve(find_tools.spec, description=text)
        return self._finder[1]


def rank(query: str, specs: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools that match the query, the best first. One that it names leads."""
    named = set(re.findall(r"[\w-]+", query))
    best = [at for at, spec in enumerate(specs) if spec.name in named]
    best = [at for at in best if len(named) == 1 or len(_words(specs[at].name)) > 1]
    if words := list(dict.fromkeys(_words(query)))[:_QUERY_WORDS]:
        scores = _scores(words, specs)
        best += sorted(scores, key=lambda at: (-scores[at], at))
    return [specs[at] for at in dict.fromkeys(best)]


def _scores(words: list[str], specs: Sequence[ToolSpec]) -> dict[int, float]:
    """By each tool's index. SQLite's full-text search brings the stemmer and the BM25 ranking."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE tools USING fts5(name, text, more, tokenize=porter)")
        for at, spec in enumerate(specs):
            texts = spec.name, spec.description, " ".join(_texts_in(spec.parameters))
            row = at, *[" ".join(_words(text)) for text in texts]
            db.execute("INSERT INTO tools (rowid, name, text, more) VALUES (?, ?, ?, ?)", row)
        search = "SELECT rowid, -bm25(tools, 3, 1, 0.3) FROM tools(?)"
        scores = dict(db.execute(search, [_any_of(words)]))

        db.execute("CREATE VIRTUAL TABLE synonyms USING fts5(line, tokenize=porter)")
        db.executemany("INSERT INTO synonyms VALUES (?)", zip(_SYNONYMS.splitlines()))
        for (line,) in db.execute("SELECT line FROM synonyms(?)", [_any_of(words)]):
            # A line counts as one more word of the query, and for less the more tools have it.
            match = f"{{name text}}: ({_any_of(line.split())})"
            found = db.execute("SELECT rowid FROM tools(?)", [match]).fetchall()
            for (at,) in found:
                scores[at] = scores.get(at, 0) + math.log(len(specs) / len(found))
    return scores


def _any_of(words: list[str]) -> str:
    return " OR ".join(f'"{word}"' for word in words)


def _words(text: str) -> list[str]:
    """It takes camelCase and snake_case apart, and Chinese and Japanese into their characters."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[\u3040-\u9fff])|(?<=[\u3040-\u9fff])", " ", text)
    return [word for word in re.findall(r"[^\W_]+", spaced.lower()) if word not in _FILLERS]


def _texts_in(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices of a schema's parameters."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        yield name
        if isinstance(inner, dict):
            yield f"{inner.get('description', '')} {inner.get('enum', '')}"
            yield from _texts_in(inner)
