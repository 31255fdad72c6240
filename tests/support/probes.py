"""The doctor's child Pythons take seconds, and a server gets a new router for most tests."""

import sys

from . import pack

process = pack.module("runtime.system.process")
_run_job = process.run_job
_outcomes = {}


def _run_each_probe_once(name, job, *more, **options):
    if name != "probe":
        return _run_job(name, job, *more, **options)
    asked = repr((name, job, sys.path))
    if asked not in _outcomes:
        _outcomes[asked] = _run_job(name, job, *more, **options)
    return _outcomes[asked]


def remember(patch=setattr):
    """For tests that neither install nor break a package."""
    patch(process, "run_job", _run_each_probe_once)
