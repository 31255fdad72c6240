"""The analysis of exceptions and crashes."""

import pytest
from attention_router.runtime.doctor import tracebacks
from attention_router.runtime.system import process


def raised(source, module="pack"):
    with pytest.raises(Exception) as caught:
        exec(source, {"__name__": module})  # noqa: S102
    return caught.value


def test_a_chain_gives_each_error_once_with_its_modules_even_where_it_loops():
    error = raised("try:\n    import triton_gone.ops\nexcept ImportError:\n    1 / 0", "a.b")
    error.__context__.__context__ = error
    links = tracebacks.chain(error)
    assert [type(link.error) for link in links] == [ZeroDivisionError, ModuleNotFoundError]
    assert links[0].modules[-1] == "a.b" and links[0].frames[-1].line == 4


def test_an_error_that_rewords_another_is_traced_to_it_and_a_second_try_is_not():
    first = "try:\n    import first_gone\nexcept ImportError as error:\n    "
    assert tracebacks.analyze(raised(first + "raise KeyError from error")).module == "first_gone"
    assert tracebacks.analyze(raised(first + "import second_gone")).module == "second_gone"


@pytest.mark.parametrize(
    ("status", "ran_out"), [(0xC000012D, True), (-1073741801, True), (0xC0000135, False)]
)
def test_a_windows_status_tells_a_lack_of_memory(status, ran_out):
    crashed = process.Outcome(False, process.describe_exit(status), status=status)
    assert tracebacks.ran_out(crashed, crashed.said_of("Python")) is ran_out
    assert (
        tracebacks.ran_out(process.Outcome(True, process.describe_exit(0)), "", status) is ran_out
    )
