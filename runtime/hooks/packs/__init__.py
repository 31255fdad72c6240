"""Living beside other node packs."""
