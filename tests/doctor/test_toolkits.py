"""CUDA toolkits, and whether an extension would compile."""

from attention_router.runtime.doctor import toolkits
from support.machines import by_id, windows


def toolkit(base, version, *files):
    folder = base / "NVIDIA GPU Computing Toolkit" / "CUDA" / f"v{version}"
    (folder / "bin" / "x64").mkdir(parents=True)
    for name in ("nvcc.exe", *files):
        (folder / "bin" / name).touch()
    return folder


def test_toolkits_and_readiness_to_compile(tmp_path):
    fitting, newest = (
        toolkit(tmp_path, "12.8", "cl.exe"),
        toolkit(tmp_path, "13.1", "x64/cudart64_13.dll"),
    )
    tools = {"setuptools": "80.9"}

    def machine_using(kit, packages):
        environ = {"PROGRAMFILES": str(tmp_path), "CUDA_PATH": str(kit), "PATH": str(kit / "bin")}
        return windows(environ=environ, packages=packages)

    machine = machine_using(newest, {"setuptools": "65.5"})
    kits = toolkits.find(machine)
    nvcc, compiler, lack = toolkits.build_obstacles(machine, kits)
    assert nvcc.values["used"] == "13.1" and nvcc.values["remedy"].values == {
        "folder": str(fitting)
    }
    assert (compiler.code, lack.code) == ("build.no_cl", "build.no_wheel")
    assert list(by_id(toolkits.findings(machine, kits))) == ["toolkit-no-cudart:v12.8"]
    assert toolkits.build_obstacles(machine_using(fitting, tools), kits) == []
