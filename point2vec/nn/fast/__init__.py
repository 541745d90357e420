"""Every speed trick of the networks. Each has a plain form, and gives its results."""
