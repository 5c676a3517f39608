"""The Agent Client Protocol, version 1: serve loops to an editor, or drive another agent."""

from bareloop.integrations.acp.editor_session import AcpContext
from bareloop.integrations.acp.server import serve_acp
from bareloop.integrations.acp.session import AcpSession, open_acp_agent
from bareloop.integrations.acp.stdio import Stdio

__all__ = ["AcpContext", "AcpSession", "Stdio", "open_acp_agent", "serve_acp"]
