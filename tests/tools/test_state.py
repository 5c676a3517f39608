import collections
import dataclasses
import datetime
import enum
import threading
import types
import zoneinfo
from decimal import Decimal
from numbers import Real
from typing import Any, TypedDict

import attrs
import pydantic
import pytest

from bareloop import ConfigError, Tool, tool
from bareloop.tools.state import Provided, State, dump_state, load_state


class Mood(enum.Enum):
    CALM = 1
    CROSS = 2


@dataclasses.dataclass
class Item:
    name: str
    due: datetime.datetime | None = None


@attrs.define
class Todo:
    items: list[Item] = attrs.Factory(list)
    tags: set[str] = attrs.Factory(set)
    by_number: dict[int, Mood] = attrs.Factory(dict)
    by_place: dict[tuple[int, int], Decimal] = attrs.Factory(dict)
    _blob: bytes = b"\xff\x00"
    doubled: int = attrs.field(default=1, converter=lambda x: x * 2)
    hidden: float = attrs.field(default=float("inf"), init=False, repr=False, eq=False)
    anything: Any = None


class Account(pydantic.BaseModel):
    name: str = pydantic.Field("", alias="Name")
    pin: int = pydantic.Field(0, exclude=True)
    todo: Item | None = None
    _visits: list[datetime.date] = pydantic.PrivateAttr(default_factory=list)


class Database:
    pass


def context_with(*values):
    fetched = []

    def fetch(cls):
        fetched.append(cls)
        return next(each for each in values if isinstance(each, cls))

    return types.SimpleNamespace(state=fetch, provided=fetch, fetched=fetched)


def typed(name: str, todo: State[Todo], db: Provided[Database]):
    return name, todo, db


def postponed(todo: "State[Todo]", /, name: "str", *, db: "Provided[Database]"):
    return name, todo, db


def raw(todo: State[Todo], arguments, db: "Provided[Database]"):
    return arguments["name"], todo, db


class Desk:
    @tool
    def method(self, name: str, todo: State[Todo], db: Provided[Database]):
        return name, todo, db


@pytest.mark.parametrize(
    "made",
    [
        tool(typed),
        tool(postponed),
        Desk().method,
        Tool.from_schema("raw", "", {"properties": {"name": {"type": "string"}}}, raw),
    ],
)
def test_states_and_provided_objects_are_hidden_and_fetched_only_at_the_call(made):
    assert list(made.spec.parameters["properties"]) == ["name"]
    assert (made.states, made.provided) == ((Todo,), (Database,))
    todo, db = Todo(), Database()
    context = context_with(todo, db)
    call = made.bind({"name": "a"}, context)
    assert context.fetched == []
    assert call() == ("a", todo, db)


def test_a_unit_test_passes_plain_values():
    assert tool(typed)("a", Todo(), None) == ("a", Todo(), None)


@pytest.mark.parametrize(
    ("hint", "problem"),
    [
        (State[Item], "give every field a default"),
        (State[Database], "Database"),
        (State[list[str]], "needs one class"),
        (Provided, "needs one class"),
        (Provided[Database] | None, "must be the whole hint"),
    ],
)
def test_a_hint_that_cannot_work_is_refused_when_the_tool_is_defined(hint, problem):
    def function(x: hint): ...

    with pytest.raises(ConfigError, match=problem):
        tool(function)


@pytest.mark.parametrize(
    "options", [{"on_crash": "again"}, {"defer": 1}, {"effect": "reads"}, {"result_chars": 0}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        tool(typed, **options)


def test_every_field_comes_back_exactly():
    due = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    todo = Todo([Item("a", due)], {"x", "y"}, {3: Mood.CROSS}, {(1, 2): Decimal("1.10")})
    todo.hidden = -0.5
    again = load_state(Todo, dump_state(todo))
    assert (again, again.hidden) == (todo, -0.5)

    account = Account(Name="Ann", pin=7, todo=Item("b"))
    account._visits.append(due.date())
    assert load_state(Account, dump_state(account)) == account


class Access(enum.Flag):
    READ = 1


class Page(pydantic.BaseModel, extra="allow"):
    address: pydantic.HttpUrl | None = None


@attrs.define
class Crawl:
    links: collections.defaultdict[str, list[int]] = attrs.Factory(
        lambda: collections.defaultdict(list)
    )
    recent: collections.deque[int] = attrs.Factory(lambda: collections.deque(maxlen=3))
    access: Access = ~Access.READ
    score: int | float = 2.0
    page: Item | Page | None = None
    began: datetime.datetime | datetime.date = datetime.date.min
    parts: list["Crawl"] = attrs.Factory(list)


def test_what_equality_overlooks_comes_back_too():
    crawl = Crawl(page=Page(address="http://a.test", more=[1]), parts=[Crawl()])
    if "Europe/Paris" in zoneinfo.available_timezones():
        paris = zoneinfo.ZoneInfo("Europe/Paris")
        crawl.began = datetime.datetime(2024, 10, 27, 2, 30, tzinfo=paris, fold=1)
    assert repr(load_state(Crawl, dump_state(crawl))) == repr(crawl)


@dataclasses.dataclass
class Label:
    name: str


class Marks(TypedDict, total=False):
    since: datetime.date
    latest: Item | Label
    score: Real
    ending: enum.Enum("Ending", {"UNIX": b"\n"})


def test_a_typed_dict_and_a_union_of_which_one_class_has_the_others_fields():
    [ending] = Marks.__annotations__["ending"]
    marks = Marks(since=datetime.date.min, latest=Label("a"), score=1.5, ending=ending)
    assert load_state(Marks, dump_state(marks, Marks)) == marks


def test_a_class_may_gain_a_field_but_not_lose_or_change_one():
    assert load_state(Todo, {"tags": ["a"]}) == Todo(tags={"a"})
    assert load_state(Account, {"pin": 3}) == Account(pin=3)
    for data, problem in [
        ({"gone": 1}, "unknown field 'gone'"),
        ({"items": [{"name": "a", "gone": 1}]}, "unknown field 'gone'"),
        ({"items": [{}]}, "name"),
        ({"doubled": 1.5}, "doubled"),
    ]:
        with pytest.raises(ConfigError, match=f"Todo does not fit.*{problem}"):
            load_state(Todo, data)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (threading.Lock(), "has no JSON form"),
        (datetime.date.min, "Todo.anything is a date"),
        ({1: 2}, "Todo.anything"),
        (collections.deque(), "Todo.anything is a deque"),
        ("x" * 1_000_000, "at most 1,000,000"),
    ],
    ids=lambda each: str(each)[:20] if isinstance(each, str) else type(each).__name__,
)
def test_what_would_not_come_back_is_not_stored(value, problem):
    with pytest.raises(ConfigError, match=f"Todo.*{problem}"):
        dump_state(Todo(anything=value))
