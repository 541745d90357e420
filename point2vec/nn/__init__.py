"""The networks, in plain torch. Internal."""
