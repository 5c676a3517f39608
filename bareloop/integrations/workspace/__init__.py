"""Tools that run commands and work on the files of one folder, and the approvals they need."""

from bareloop.integrations.workspace.changes import Change
from bareloop.integrations.workspace.folder import READ_ONLY_TOOLS, Workspace, workspace_tools
from bareloop.integrations.workspace.permissions import Ask, Permissions, Question

__all__ = [
    "READ_ONLY_TOOLS",
    "Ask",
    "Change",
    "Permissions",
    "Question",
    "Workspace",
    "workspace_tools",
]
