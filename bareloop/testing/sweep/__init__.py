"""The cancel sweep: `runs` drives it, `stepper` counts, `witness` observes, `promises` judges."""
