"""Conversations in SQLite or PostgreSQL.

`store` has what users call, and `backend` the rules of ownership that both databases keep. A write
goes from `journal` through `encoding` to the `committer`. A read goes through `reader`, which uses
the index of turns that `conversation.past` defines. `submissions` is a runner's queue.
"""
