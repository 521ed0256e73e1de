"""The tools of a Model Context Protocol server, through its official SDK."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from envs_jax.common.errors import RpoError, summarize_error
from rpo.errors import ServerFault
from rpo.signatures import SchemaTool


@contextlib.contextmanager
def connect_mcp(server: Any, timeout: float = 300.0) -> Iterator[list[SchemaTool]]:
    """Yields the server's tools, for `with_tools`. All episodes share one connection.

    Args:
      server: a command as a list of strings, a URL, or anything else that `mcp.Client` takes.
      timeout: the seconds that a call may take.
    """
    try:
        import mcp
        from anyio.from_thread import start_blocking_portal
    except ImportError as error:
        raise RpoError('MCP needs the extra mcp: pip install ".[mcp]"') from error
    if isinstance(server, list):
        server = mcp.StdioServerParameters(command=server[0], args=server[1:])

    def call_tool(name: str, arguments: dict[str, Any]) -> str:
        try:
            result = portal.call(client.call_tool, name, arguments, timeout)
        except mcp.MCPError as error:
            if error.code == mcp.types.INVALID_PARAMS:
                raise ValueError(error.message) from error
            raise ServerFault(f"The MCP server failed in {name}: {error.message}") from error
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise ValueError(text)
        return text

    def build_tool(tool: Any) -> SchemaTool:
        call = functools.partial(call_tool, tool.name)
        return SchemaTool(
            re.sub(r"\W|^(?=\d)", "_", tool.name), tool.description, tool.input_schema, call
        )

    with start_blocking_portal() as portal, contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(server)))
            pages = [portal.call(client.list_tools)]
            while cursor := pages[-1].next_cursor:
                pages.append(portal.call(functools.partial(client.list_tools, cursor=cursor)))
        except Exception as error:  # Each transport has its own errors, in nested groups.
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise RpoError(
                f"Can't list the MCP server's tools: {summarize_error(cause)}"
            ) from error
        connection = stack.pop_all()
        stack.callback(connection.close)  # The SDK would wrap the caller's exception in a group.
        yield [build_tool(tool) for page in pages for tool in page.tools]
