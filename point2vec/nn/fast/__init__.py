"""Every speed trick of the networks. Each gives the same results as a plain form."""
