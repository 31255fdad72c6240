"""What the pack tells its users: a code with values, put into words last."""
