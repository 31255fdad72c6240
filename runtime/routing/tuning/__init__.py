"""Times the candidates on this machine."""
