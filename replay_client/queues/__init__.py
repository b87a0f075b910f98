"""A client's side of a queue: inserting groups, leasing them, and acknowledging them."""
