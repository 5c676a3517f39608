"""150 tools such as ten MCP servers offer, and needs that a model might look one up for.

A language model wrote all of it. The ranking's synonyms were written after the first needs had been
tried, so only the fresh needs, whose tools were drawn at random, say how good it is.
"""

from bareloop import Tool

#: Each line has a tool's name, its description and its parameters.
_TOOLS = """\
github_create_issue | Create a new issue in a GitHub repository. | repo title body labels
github_list_issues | List issues in a repository, filtered by state, label or assignee. | repo state
github_comment_issue | Add a comment to an existing issue. | repo issue_number body
github_create_pull_request | Open a pull request from one branch into another. | repo head base
github_merge_pull_request | Merge a pull request into its base branch. | repo pull_number method
github_get_pull_request_diff | Get the diff of the files changed by a pull request. | repo number
github_request_review | Request reviewers for a pull request. | repo pull_number reviewers
github_list_commits | List the commits of a branch, newest first. | repo branch author since
github_create_branch | Create a branch from an existing ref. | repo branch from_ref
github_get_file_contents | Get the contents of a file or directory in a repository. | repo path ref
github_search_code | Search for code across repositories. | query language limit
github_create_release | Publish a release with a tag and release notes. | repo tag notes draft
github_list_workflow_runs | List GitHub Actions workflow runs and their conclusions. | repo branch
github_rerun_workflow | Re-run the failed jobs of a CI workflow run. | repo run_id
github_fork_repository | Fork a repository to your account or an organization. | repo organization
slack_post_message | Post a message to a Slack channel. | channel text
slack_reply_to_thread | Reply to a message thread in a channel. | channel thread_ts text
slack_send_dm | Send a direct message to a user. | user text
slack_add_reaction | Add an emoji reaction to a message. | channel timestamp emoji
slack_get_channel_history | Get recent messages from a channel. | channel oldest limit
slack_search_messages | Search messages across the workspace. | query sort limit
slack_list_channels | List public channels in the workspace. | cursor limit
slack_create_channel | Create a public or private channel. | name is_private
slack_archive_channel | Archive a channel that is no longer used. | channel
slack_invite_to_channel | Invite users to a channel. | channel users
slack_get_user_profile | Get a user's profile, including title and time zone. | user
slack_set_status | Set your custom status text and emoji. | text emoji expiration
slack_upload_file | Upload a file and share it in a channel. | channel path title
slack_pin_message | Pin a message to a channel. | channel timestamp
slack_schedule_message | Schedule a message to be posted at a later time. | channel text post_at
calendar_create_event | Create a calendar event and invite attendees. | title start end attendees
calendar_list_events | List upcoming events in a time range. | calendar time_min time_max
calendar_update_event | Change an event's time, title or location. | event_id start end location
calendar_delete_event | Delete an event and notify its attendees. | event_id notify
calendar_freebusy | Query free and busy times of several people. | emails time_min time_max
calendar_respond | Accept or decline an invitation. | event_id response
calendar_book_room | Reserve a meeting room. | room start end capacity
gmail_send | Send an email, optionally with attachments. | to subject body attachments
gmail_search | Search emails in the mailbox with Gmail query syntax. | query limit
gmail_read | Read the full content of an email. | message_id format
gmail_create_draft | Save an email as a draft without sending it. | to subject body
gmail_forward | Forward an email to other recipients. | message_id to note
gmail_modify_labels | Add or remove labels on an email. | message_id add remove
gmail_download_attachment | Download an attachment of an email. | message_id attachment_id
gmail_set_vacation | Turn the out-of-office auto-reply on or off. | enabled message start end
stripe_create_customer | Create a customer in Stripe. | name email
stripe_list_customers | List customers, optionally by email address. | email limit
stripe_create_refund | Refund a payment in full or in part. | payment_intent amount reason
stripe_list_payments | List the payments of a customer. | customer created limit
stripe_create_invoice | Create a draft invoice for a customer. | customer days_until_due
stripe_finalize_invoice | Finalize a draft invoice and send it for payment. | invoice
stripe_list_invoices | List invoices by status: draft, open, paid or overdue. | customer status
stripe_cancel_subscription | Cancel a subscription now or at the period's end. | subscription when
stripe_update_subscription | Move a subscription to another plan or quantity. | subscription price
stripe_create_coupon | Create a coupon for a percent or fixed discount. | percent_off duration
stripe_create_payment_link | Create a shareable link to a checkout page. | price quantity
stripe_retrieve_balance | Retrieve the account's available and pending balance. | account
stripe_list_disputes | List disputes and chargebacks. | charge limit
stripe_create_product | Create a product in the catalog. | name description
stripe_list_payouts | List payouts to your bank account. | status arrival_date
k8s_list_pods | List pods in a Kubernetes namespace with their status. | namespace selector
k8s_pod_logs | Fetch the logs of a container in a pod. | namespace pod container tail
k8s_exec | Execute a command inside a running container. | namespace pod command
k8s_delete_pod | Delete a pod. | namespace pod grace_period
k8s_scale_deployment | Set the number of replicas of a deployment. | namespace name replicas
k8s_rollout_restart | Restart all pods of a deployment, one by one. | namespace name
k8s_rollout_undo | Roll a deployment back to its previous revision. | namespace name revision
k8s_apply_manifest | Apply a YAML manifest to the cluster. | manifest namespace dry_run
k8s_describe | Describe a resource in detail. | kind namespace name
k8s_list_events | List recent cluster events and warnings. | namespace since
k8s_top_nodes | Show CPU and memory usage of the nodes. | selector
k8s_drain_node | Cordon a node and evict its pods for maintenance. | node force
k8s_get_secret | Read the keys of a secret. | namespace name
k8s_port_forward | Forward a local port to a pod or service. | namespace target port
k8s_helm_install | Install or upgrade a Helm chart. | release chart values
pg_query | Run a read-only SQL query on the PostgreSQL database. | sql parameters
pg_execute | Execute an INSERT, UPDATE or DELETE statement. | sql parameters
pg_list_tables | List the tables of a schema. | schema
pg_describe_table | Show a table's columns, types and constraints. | schema table
pg_explain | Show the execution plan and cost of a query. | sql analyze
pg_slow_queries | Report the slowest queries by total time. | limit
pg_create_index | Create an index on columns of a table. | table columns unique
pg_list_locks | List locks and the sessions that block others. | database
pg_terminate_backend | Terminate a database session by its process id. | pid
pg_vacuum | Vacuum a table to reclaim storage. | table full
pg_dump | Back up a database to a file. | database path format
pg_restore | Restore a database from a backup file. | database path
pg_grant | Grant privileges on a table to a role. | role table privileges
pg_replication_status | Show replicas and their replication lag. | cluster
pg_table_sizes | Show the disk space used by each table. | schema limit
drive_search | Search Google Drive for files by name or content. | query limit
drive_read_file | Read the content of a Drive file as text. | file_id
drive_upload | Upload a local file to a Drive folder. | path folder_id
drive_share | Share a file with a person as viewer, commenter or editor. | file_id email role
drive_revoke_access | Remove a person's permission on a file. | file_id email
drive_move | Move a file to another folder. | file_id folder_id
drive_trash | Move a file to the trash. | file_id
drive_create_folder | Create a folder. | name parent_id
drive_export | Export a document as PDF, DOCX or HTML. | file_id format
drive_list_revisions | List the earlier versions of a file. | file_id
sheets_read_range | Read cell values from a range of a spreadsheet. | spreadsheet_id range
sheets_append_rows | Append rows to the end of a sheet. | spreadsheet_id sheet rows
sheets_update_cells | Overwrite the cells in a range. | spreadsheet_id range values
sheets_add_chart | Add a chart to a spreadsheet. | spreadsheet_id range chart_type
docs_create | Create a Google Docs document. | title content
browser_navigate | Navigate the browser to a URL. | url
browser_go_back | Go back to the previous page. | tab
browser_click | Click an element on the page. | selector button
browser_type | Type text into an input field. | selector text submit
browser_select_option | Select an option in a dropdown. | selector values
browser_hover | Hover the mouse over an element. | selector
browser_screenshot | Take a screenshot of the current page. | full_page path
browser_snapshot | Capture the accessibility tree of the page. | tab
browser_evaluate | Evaluate JavaScript on the page. | expression
browser_wait_for | Wait for text to appear or disappear. | text timeout
browser_console_messages | Return the console's messages and errors. | level
browser_network_requests | List network requests made since the page loaded. | filter
browser_resize | Resize the browser window. | width height
browser_handle_dialog | Accept or dismiss an alert or confirm dialog. | accept text
browser_close | Close a browser tab. | tab
jira_create_ticket | Create a Jira ticket: a bug, story or task. | project summary type
jira_search | Search tickets with JQL. | jql fields limit
jira_get_ticket | Get a ticket's details and comments. | key
jira_transition | Move a ticket to another status, such as In Progress or Done. | key status
jira_assign | Assign a ticket to a user. | key assignee
jira_add_comment | Comment on a ticket. | key body
jira_log_work | Log time spent on a ticket. | key time_spent started
jira_link_tickets | Link two tickets as blocking, duplicate or related. | inward outward type
jira_list_sprints | List the sprints of a board. | board state
jira_add_to_sprint | Move tickets from the backlog into a sprint. | sprint keys
confluence_search | Search the wiki's pages. | query space
confluence_get_page | Get the content of a wiki page. | page_id
confluence_create_page | Create a wiki page in a space. | space title body
confluence_update_page | Replace the content of a wiki page. | page_id body version
confluence_list_spaces | List the wiki's spaces. | limit
datadog_query_metrics | Query a metric's time series, such as latency or error rate. | query start
datadog_search_logs | Search application logs by service and time. | query service start end
datadog_get_trace | Get the spans of a distributed trace. | trace_id
datadog_create_monitor | Create a monitor that alerts when a metric crosses a threshold. | query
datadog_mute_monitor | Mute a monitor's notifications for a while. | monitor_id until
datadog_list_dashboards | List dashboards. | filter
datadog_list_hosts | List the hosts that report to Datadog. | filter limit
pagerduty_list_incidents | List open incidents by urgency. | status urgency
pagerduty_trigger_incident | Trigger an incident and page the responder. | service title urgency
pagerduty_acknowledge | Acknowledge an incident to stop its escalation. | incident_id
pagerduty_resolve | Mark an incident as resolved. | incident_id resolution
pagerduty_list_oncalls | List who is on call for each schedule. | schedule since until
pagerduty_create_override | Override a schedule so that another user covers a shift. | schedule user
sentry_list_errors | List unresolved exceptions of a project by frequency. | project period
sentry_get_stacktrace | Get the stack trace of an error event. | event_id
"""

#: What is needed, and the tool that does it.
NEEDS = {
    "report a bug in our open source repo": "github_create_issue",
    "see what code a PR changes": "github_get_pull_request_diff",
    "retry the CI build that failed": "github_rerun_workflow",
    "find where a function is used in our repositories": "github_search_code",
    "tell the team in their channel that the deploy is finished": "slack_post_message",
    "privately message a colleague": "slack_send_dm",
    "catch up on what was said in a channel recently": "slack_get_channel_history",
    "find a time when everyone is free to meet": "calendar_freebusy",
    "set up a meeting with two attendees tomorrow": "calendar_create_event",
    "answer mail automatically while I am out of the office": "gmail_set_vacation",
    "look for emails from the landlord": "gmail_search",
    "give a customer their money back for a payment": "stripe_create_refund",
    "which invoices have not been paid yet": "stripe_list_invoices",
    "make a 20% discount code": "stripe_create_coupon",
    "run more replicas of the web service": "k8s_scale_deployment",
    "revert a bad deployment to the version before": "k8s_rollout_undo",
    "see what a crashing container printed": "k8s_pod_logs",
    "what columns does the orders table have": "pg_describe_table",
    "find out why the database is slow": "pg_slow_queries",
    "make a backup of the database": "pg_dump",
    "let a coworker edit my file": "drive_share",
    "add a new row to a spreadsheet": "sheets_append_rows",
    "turn a document into a PDF": "drive_export",
    "capture an image of how the web page looks": "browser_screenshot",
    "fill in a form field on a website": "browser_type",
    "mark a ticket as done": "jira_transition",
    "record the hours I spent on a task": "jira_log_work",
    "get alerted when latency goes above a threshold": "datadog_create_monitor",
    "who is on call tonight": "pagerduty_list_oncalls",
    "the most frequent exceptions in production": "sentry_list_errors",
}
FRESH_NEEDS = {
    "bring the new hire into the project's channel": "slack_invite_to_channel",
    "put a file from my computer in cloud storage": "drive_upload",
    "how has the error rate developed over the last hour": "datadog_query_metrics",
    "plan these stories for the next sprint": "jira_add_to_sprint",
    "what does ticket OPS-12 say": "jira_get_ticket",
    "ship version 2.0 with a changelog": "github_create_release",
    "tag this mail as important": "gmail_modify_labels",
    "we need a separate channel for the launch": "slack_create_channel",
    "which transaction is blocking the others": "pg_list_locks",
    "wake up the engineer on duty about an outage": "pagerduty_trigger_incident",
    "deploy redis to the cluster from its chart": "k8s_helm_install",
    "what tables are there in the database": "pg_list_tables",
    "return to the page I was on before": "browser_go_back",
    "kill a stuck pod": "k8s_delete_pod",
    "note that one ticket duplicates another": "jira_link_tickets",
    "say no to a meeting I was invited to": "calendar_respond",
    "put a thumbs up on her message": "slack_add_reaction",
    "speed up lookups on a column": "pg_create_index",
    "land an approved PR on main": "github_merge_pull_request",
    "restart the service without downtime": "k8s_rollout_restart",
    "look up credentials that are stored in Kubernetes": "k8s_get_secret",
    "see how a document looked in past versions": "drive_list_revisions",
    "follow one request across services, span by span": "datadog_get_trace",
    "which bugs are still open in the repository": "github_list_issues",
    "pause until the loading message is gone": "browser_wait_for",
    "what did the checkout service log last night": "datadog_search_logs",
    "register a new customer for billing": "stripe_create_customer",
    "check the site at the width of a phone": "browser_resize",
    "open that email and see what it says": "gmail_read",
    "throw away a file that I no longer need": "drive_trash",
}


def catalogue(*, defer: bool) -> list[Tool]:
    return [_tool(*line.split(" | "), defer=defer) for line in _TOOLS.splitlines()]


def _tool(name: str, description: str, parameters: str, *, defer: bool) -> Tool:
    names = parameters.split()
    properties = {
        each: {"type": "string", "description": f"The {each.replace('_', ' ')}."} for each in names
    }
    schema = {"properties": properties, "required": names[:1]}
    return Tool.from_schema(name, description, schema, lambda arguments: "Done.", defer=defer)
