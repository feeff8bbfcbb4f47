"""What people see, on a terminal, in a log or in a notebook."""
