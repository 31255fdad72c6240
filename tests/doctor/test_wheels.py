"""Whether a wheel fits, by the names that builders really give them, and by what is in them."""

import pytest
from attention_router.runtime import cli
from attention_router.runtime.doctor import machine as machines
from attention_router.runtime.doctor import wheels
from support import installing
from support.machines import linux, windows

SAGE = "sageattention-2.2.0+cu128torch2.8.0.post3-cp39-abi3-win_amd64.whl"
FLASH = "flash_attn-2.8.3+cu12torch2.8cxx11abi{}-cp312-cp312-linux_x86_64.whl"
UNTAGGED = "sageattention-2.2.0-cp312-cp312-win_amd64.whl"


def tags_judged(answer, machine, name):
    return [each.tag for each in wheels.judge(machine, name)[1] if each.fits is answer]


def fits(machine, name):
    return wheels.overall(wheels.judge(machine, str(name))[1])


@pytest.mark.parametrize(
    "pasted",
    [
        SAGE,
        f' "C:\\Users\\Ann Lee\\Downloads\\{SAGE}" ',
        f"https://example.org/v2.2.0/{SAGE.replace('+', '%2B')}?download=true",
        SAGE.replace(".whl", " (1).whl"),
        SAGE.replace("+", " "),
        SAGE.removesuffix(".whl"),
    ],
)
def test_names_are_taken_as_people_paste_them(pasted):
    assert wheels.file_name(pasted) == SAGE and fits(windows(), pasted)


@pytest.mark.parametrize(
    ("machine", "name", "expected"),
    [
        (windows(), SAGE.replace("2.8.0", "2.9.0"), ["torch"]),
        (windows(), SAGE.replace("2.8.0", "2.7.1andhigher"), []),
        (windows(), SAGE.replace("2.8.0", "2.10.0andhigher"), ["torch"]),
        (windows(), SAGE.replace("cu128", "cu126"), []),
        (windows(120), SAGE.replace("cu128", "cu126"), ["GPU"]),
        (windows(120), SAGE.replace(".post3", ".sm89"), ["GPU"]),
        (windows(), SAGE.replace(".post3", ".sm80.sm120"), []),
        (windows(), SAGE.replace("cu128", "rocm7.2"), ["CUDA"]),
        (windows(), SAGE.replace("cu128", "cu130").replace("cp39", "cp313"), ["Python", "CUDA"]),
        (windows(), SAGE.replace("cp39-abi3", "cp311-cp311"), ["Python"]),
        (windows(), FLASH.format("TRUE"), ["platform"]),
        (linux(), FLASH.format("TRUE"), ["C++ ABI"]),
        (linux(), FLASH.format("1"), ["C++ ABI"]),
        (linux(), FLASH.format("FALSE"), []),
        (windows(), "sageattention-1.0.6-py3-none-any.whl", []),
        (windows(), "numpy-2.3.0-cp312-cp312-win_amd64.whl", []),
        (windows(), "triton_windows-3.6.0.post26-cp312-cp312-win_amd64.whl", ["torch"]),
        (windows(), "torchvision-0.23.0+cu128-cp312-cp312-win_amd64.whl", []),
        (windows(), "torchvision-0.24.0+cu128-cp312-cp312-win_amd64.whl", ["torch"]),
        (windows(), "xformers-0.0.36-py3-none-any.whl", ["torch"]),
    ],
)
def test_each_tag_is_judged(machine, name, expected):
    assert tags_judged(False, machine, name) == expected
    assert fits(machine, name) is (not expected)


@pytest.mark.parametrize(
    ("version", "torch", "cuda"),
    [
        ("2.8.3+d20260120.cu130torch2.11.0cxx11abiTRUE", "2.11.0", "13.0"),
        ("2.8.4+d20260328cu130torch2.11.0cxx11abiTRUE", "2.11.0", "13.0"),
        ("3.0.0+20260318.cu128torch2100cxx11abitrue.8afc61", "2.10.0", "12.8"),
        ("3.0.0+cu128torch2.9gite2743ab", "2.9.1", "12.8"),
        ("0.17.3+torch240cu124", "2.4.0", "12.4"),
        ("0.17.3+torch210cu121", "2.1.0", "12.1"),
        ("0.21.6+torch210cu130", "2.10.0", "13.0"),
        ("1.0.0+cu128torch271", "2.7.1", "12.8"),
        ("1.2.1+cu12.8torch2.10", "2.10.0", "12.8"),
        ("0.0.34+torch2.10cu130", "2.10.0", "13.0"),
        ("2.2.0.post3+cu128torch2.10.0", "2.10.0", "12.8"),
        ("0.21.6+d20260509.cu130torch2.13.0.dev20260525cxx11abi1", "2.13.0", "13.0"),
        ("2.1.2+pt28cu128", "2.8.0", "12.8"),
    ],
)
def test_each_builders_spelling_fits_its_own_torch_and_cuda_and_no_other(version, torch, cuda):
    name = f"flash_attn-{version}-cp312-cp312-win_amd64.whl"
    assert fits(windows(torch={"version": torch, "cuda": cuda}), name) is True
    other = windows(torch={"version": "2.14.1", "cuda": "11.8"})
    assert tags_judged(False, other, name) == ["CUDA", "torch"]


@pytest.mark.parametrize(
    ("name", "unknown"),
    [
        (UNTAGGED, ["CUDA", "torch"]),
        (UNTAGGED.replace("2.2.0", "2.2.0+cu128"), ["torch"]),
        ("nunchaku-1.0.2+torch2.10-cp312-cp312-win_amd64.whl", ["CUDA"]),
        ("natten-0.21.6+torch210cu12-cp312-cp312-win_amd64.whl", ["torch"]),
        ("xformers-0.0.32.post2-cp39-abi3-win_amd64.whl", ["CUDA", "torch"]),
        ("xformers-0.0.36-py3-none-any.whl", ["mslk"]),
    ],
)
def test_what_a_name_does_not_say_cannot_be_told(name, unknown):
    machine = windows(torch={"version": "2.10.0"})
    assert fits(machine, name) is None and tags_judged(None, machine, name) == unknown


@pytest.mark.parametrize(
    ("name", "requires", "library", "expected"),
    [
        (UNTAGGED, "torch==2.8.0", "cudart64_12.dll", True),
        (UNTAGGED, "torch==2.9.0", "cudart64_12.dll", False),
        (UNTAGGED, "torch>=2.4", "cudart64_12.dll", None),
        (UNTAGGED, "numpy", "cudart64_13.dll", False),
        (UNTAGGED.replace("sageattention", "other"), "numpy", "c10.dll", None),
    ],
)
def test_the_file_itself_tells_more(tmp_path, name, requires, library, expected):
    files = installing.package("sageattention", "2.2.0", "", requires=[requires])
    (tmp_path / name).write_bytes(installing.zipped(files | {"x/_fused.pyd": f"MZ\0{library}\0"}))
    assert fits(windows(), tmp_path / name) is expected


@pytest.mark.parametrize(
    ("name", "code", "says"),
    [
        (SAGE, 0, "This wheel fits"),
        ("six-1.0-cp27-cp27m-win32.whl", 1, "does not fit"),
        ("notes.txt", 2, "not the name"),
        ("half/six-1.0-py3-none-any.whl", 2, "Download it again"),
        (UNTAGGED, 3, "does not say which torch"),
    ],
)
def test_the_commands_exit_code(name, code, says, monkeypatch, capsys, tmp_path):
    installing.write(tmp_path, {"half/six-1.0-py3-none-any.whl": "PK"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machines, "in_full", windows)
    assert cli.main(["wheel", name]) == code and says in "".join(capsys.readouterr())
