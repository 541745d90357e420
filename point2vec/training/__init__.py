"""What every task needs around its loss: schedules, saving, stopping, logging. Internal."""
