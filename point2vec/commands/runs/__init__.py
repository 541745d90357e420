"""From configs and flags to a trainer, a task and data: what fit, validate and test share."""
