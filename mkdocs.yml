site_name: bareloop
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
extra_css: [site.css]
hooks: [docs/hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Contents: index.md
  - Learn:
      - Tutorial: tutorial.md
      - From asyncio and FastAPI: asyncio.md
      - From other agent libraries: migrating.md
  - Build an agent:
      - Turns: loop.md
      - Tools: tools.md
      - Structured answers: answers.md
      - Cancellation: cancellation.md
      - Approvals: approvals.md
      - Plugins: plugins.md
      - Recipes: recipes.md
      - Commands and files: workspace.md
      - MCP servers: mcp.md
      - Testing: testing.md
  - Reach a model:
      - Providers: providers.md
      - The local model: local.md
      - Connections: connections.md
      - Broken streams: resilience.md
  - Keep it running:
      - Unattended agents: unattended.md
      - A long context: compaction.md
      - The journal: journal.md
      - PostgreSQL: postgres.md
      - Runners: runner.md
      - The web app: web.md
      - Temporal: temporal.md
      - Tracing: tracing.md
      - Going to production: production.md
  - Use it:
      - The command line: cli.md
      - Editors and other agents: acp.md
  - API:
      - bareloop: api/bareloop.md
      - testing: api/testing.md
      - adapters: api/adapters.md
      - adapters.processes: api/processes.md
      - integrations.acp: api/acp.md
      - integrations.bridge: api/bridge.md
      - integrations.local: api/local.md
      - integrations.mcp: api/mcp.md
      - integrations.otel: api/otel.md
      - integrations.temporal: api/temporal.md
      - integrations.web: api/web.md
      - integrations.workspace: api/workspace.md
  - Details:
      - Types and results: reference/types.md
      - Requests: reference/providers.md
      - Replies: reference/replies.md
      - Connections: reference/connections.md
      - The local model: reference/local.md
      - Stores: reference/stores.md
      - The web app: reference/web.md
      - Temporal: reference/temporal.md
      - Workspace: reference/workspace.md
      - MCP: reference/mcp.md
      - ACP: reference/acp.md
      - Spans: reference/tracing.md
      - The test kit: reference/testing.md
      - The command line: reference/cli.md
  - The project:
      - Guarantees and limits: guarantees.md
      - Performance: performance.md
      - Architecture: architecture.md
