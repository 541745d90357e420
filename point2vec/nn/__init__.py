"""The networks, as their papers write them. `fast` holds what speeds them up. Internal."""
