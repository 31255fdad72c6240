"""One file per backend; `registry` lists them. Importing this package needs no torch."""
