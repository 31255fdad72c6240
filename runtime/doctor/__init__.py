"""Finds what is wrong with torch, Triton and the attention libraries, and says how to fix it.

`machine` and `probes` gather the facts, the `*_checks` and `import_rules` judge them, and
`examination` runs them all. It needs only the standard library and `packaging`, never torch.
"""
