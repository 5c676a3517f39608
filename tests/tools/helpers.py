"""One call or one answer, through a whole turn."""

from bareloop import BareLoop, tool
from bareloop.testing import Call, Say, ScriptedClient


async def call(the_tool, arguments, **options):
    client = ScriptedClient(Say(Call(the_tool.name, arguments)), "done")
    return (await BareLoop(client, tools=[the_tool], **options).turn("go")).tool_results[0]


async def result_of(value, **options):
    async def give():
        return value

    return await call(tool(give), {}, **options)


def echo(hint):
    """A tool that returns its one parameter, `x`."""

    def echo(x):
        return x

    echo.__annotations__ = {"x": hint}
    return tool(echo)


def bound(the_tool, **arguments):
    return the_tool.bind(arguments, None)()
