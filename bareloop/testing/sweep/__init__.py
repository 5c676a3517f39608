"""The sweeps, which run a scenario again and again, and disturb it at a later point each time.

`cancels` and `crashes` drive the two sweeps, and `common` has what they share. `stepper` makes the
order of tasks repeatable. For a cancel, `witness` observes and `promises` judges.
"""
