"""The `check` command."""

import pytest
from attention_router.runtime import cli, tools
from support import calls, faulty


def test_check_passes_on_a_sound_kernel_and_really_reaches_it(enlist, capsys):
    kernel = enlist(faulty.Lossy())
    assert cli.main(["check"]) == 0 and kernel.calls >= 9
    printed, total = capsys.readouterr(), len(tools.CASES)
    assert f"{total} of {total} cases are right" in printed.out
    assert printed.err.count(f" of {total} done") == 10


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (faulty.Unwritten, "the error is over"),
        (faulty.CentresKInPlace, "an input was altered"),
        (faulty.DividesByChannelPeak, "the result holds NaN or infinity"),
    ],
)
def test_check_fails_on_each_kind_of_wrong_result(enlist, capsys, monkeypatch, kernel, fault):
    enlist(kernel())
    calls.configure(guards=False)
    monkeypatch.setattr(tools, "CASES", [case for case in tools.CASES if "V channel" in case.name])
    assert cli.main(["check"]) == 1 and f"WRONG: {fault}" in capsys.readouterr().out
