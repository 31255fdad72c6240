"""The work behind the commands `bench`, `check` and `replay`."""
