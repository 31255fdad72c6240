"""Times the candidates on this machine, and keeps the times."""
