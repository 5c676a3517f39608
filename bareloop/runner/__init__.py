"""Turns that outlive their caller.

Read the modules in this order: `requests` (what is stored), `core` and `turns` (what users call),
`engine` (the rules of a line), `job` (one try at one request), and then `local` and `scheduler`
(the engine on a store). `stored` reads a turn back from its journal, and `watcher` joins that to
its live events. `regenerate` brings back a turn whose replacement got no reply.
"""
