"""A ComfyUI install that follows the doctor's advice, with its own account of what then works.

Its rules come from the libraries' source, and share no code with the doctor's. Advice reaches it
only as a user would get it: as a command line, or as the words of a fix.
"""

import re
import shlex
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from attention_router.runtime.doctor import examination, probes, triton_probe
from attention_router.runtime.doctor.installer import planning
from attention_router.runtime.doctor.inventory import Distribution, Inventory
from attention_router.runtime.doctor.machine import Launch, Launcher, Machine, Torch
from attention_router.runtime.doctor.probes import Evidence, Package
from attention_router.runtime.doctor.ptxas import Slot
from attention_router.runtime.doctor.tracebacks import Frame, Trace
from attention_router.runtime.doctor.triton_probe import Progress
from attention_router.runtime.system.driver import Gpu
from packaging.requirements import Requirement

AMD = 0
LAYOUTS = {
    "portable": (r"D:\ComfyUI\python_embeded\python.exe", r"D:\ComfyUI\run_nvidia_gpu.bat"),
    "desktop": (r"C:\Ann Lee\.venv\Scripts\python.exe", r"C:\Ann Lee\user\comfy.settings.json"),
    "venv": (r"C:\ComfyUI\venv\Scripts\python.exe", r"C:\ComfyUI\start.bat"),
    "linux": ("/srv/Comfy UI/venv/bin/python", "/srv/Comfy UI/start.sh"),
}
TRITON_OF_TORCH = {5: 1, 6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8}
TRITONS = [f"3.{minor}.0" for minor in range(1, 9)]
PYPI = {
    "triton": TRITONS,
    "triton-windows": TRITONS,
    "bitsandbytes": ["0.45.0", "0.49.0"],
    "sageattention": ["1.0.6"],
    "comfy-kitchen": ["0.2.31"],
}
TORCH_INDEX = {
    "cu124": range(4, 7),
    "cu126": range(6, 15),
    "cu128": range(7, 12),
    "cu130": range(9, 15),
    "cpu": range(15),
    "rocm7.2": range(10, 15),
}
NEEDS_OF_FLAG = {
    "--use-sage-attention": "sageattention",
    "--use-flash-attention": "flash_attn",
    "--use-ck-attention": "comfy-kitchen",
}
SITE = Path("/nowhere/site-packages")
NO_DLL = "ImportError: DLL load failed"


@cache
def installed(name, version):
    """Its record, as if all its files were there."""
    spelt = name.replace("-", "_")
    found = Distribution(SITE / f"{spelt}-{version}.dist-info")
    found.modules, found.declared = {spelt.removesuffix("_windows")}, []
    found.damage = lambda *_: ()
    return found


def minor(version):
    return int(version.split(".")[1])


@dataclass
class Install:
    arch: int
    layout: str
    torch: str
    flag: str | None = None
    packages: dict = field(default_factory=dict)
    damaged: set = field(default_factory=set)
    driver_cuda: int = 13
    cc: str | None = None
    old_runtime: bool = False
    has_pip: bool = True
    is_new_comfyui: bool = False
    added: set = field(default_factory=set)  # by advice

    def __post_init__(self):
        self.windows, self.has_headers = self.layout != "linux", self.layout != "portable"
        self.triton_name = "triton-windows" if self.windows else "triton"
        self.packages |= {"comfy-kitchen": "0.2.31", "setuptools": "80.9"}
        self._bring_triton()

    def _bring_triton(self):
        if not self.windows and self.cuda:
            version = f"3.{TRITON_OF_TORCH[minor(self.torch)]}.0"
            if self.packages.get("triton") != version:
                self.packages["triton"] = version
                self.damaged.discard("triton")

    # What works.

    @property
    def cuda(self):
        found = re.search(r"\+cu(\d\d)(\d)", self.torch)
        return found and (int(found[1]), int(found[2]))

    @property
    def triton(self):
        version = self.packages.get("triton-windows") or self.packages.get("triton")
        return version and minor(version)

    def kernels(self):
        if not self.cuda:
            return ()
        old = (60,) if self.cuda < (12, 8) or minor(self.torch) < 8 else ()
        return *old, 75, 80, 86, 90, *((120,) if self.cuda >= (12, 8) else ())

    def sees_gpu(self):
        return bool(self.arch and self.cuda and self.cuda[0] <= self.driver_cuda)

    def uses_gpu(self):
        if not self.arch:
            return "rocm" in self.torch
        return self.sees_gpu() and any(0 <= self.arch - k < 10 for k in self.kernels())

    def triton_fails_at(self):
        if "triton" in self.damaged or self.old_runtime:
            return "import"
        if self.cc or not self.has_headers:
            return "C helper"
        return "ptxas" if self.arch >= 100 and self.triton < 3 else None

    def triton_breaks_torch(self):
        return bool(self.triton and self.triton >= 3 and minor(self.torch) <= 6)

    def import_error(self, name):
        """Its text, and the package that it came from."""
        version = self.packages[name]
        if name == "sageattention" and not self.triton:
            return "ModuleNotFoundError: No module named 'triton'", "triton"
        has_triton = self.triton and self.triton_fails_at() != "import"
        if name == "sageattention" and not has_triton:
            return NO_DLL, "triton"
        if name == "bitsandbytes" and version == "0.45.0" and has_triton and self.triton >= 2:
            return "ModuleNotFoundError: No module named 'triton.ops'", "triton"
        if name == "comfy-kitchen" and self.is_new_comfyui and minor(self.torch) < 7:
            return "ValueError: infer_schema", None
        if built := re.search(r"\+cu(\d\d)\dtorch2\.(\d+)[.\d]*(andhigher)?", version):
            own, wanted = minor(self.torch), int(built[2])
            fits = own >= wanted if built[3] else own == wanted
            if not (fits and self.cuda and self.cuda[0] == int(built[1])):
                return NO_DLL, None
        return (NO_DLL, None) if name in self.damaged else None

    def works(self, name):
        if name not in self.packages or self.import_error(name):
            return False
        return name != "comfy-kitchen" or (self.arch >= 75 and self.driver_cuda >= 13)

    def triton_runs_attention(self):
        return bool(self.triton) and (self.arch >= 80 or (self.arch == 75 and self.triton <= 2))

    def runs_sage(self):
        compiles = self.triton_runs_attention() and not self.triton_fails_at()
        return self.works("sageattention") and compiles

    def has_what_it_installs(self, triton_only):
        return self.triton and not self.triton_fails_at() if triton_only else self.runs_sage()

    def troubles(self):
        named = [name for name in self.packages if not name.startswith("triton")]
        stage = self.triton_fails_at() if self.triton and self.arch else None
        found = {
            "torch is damaged": "torch" in self.damaged,
            "the GPU is unused": not self.uses_gpu(),
            "Triton breaks torch": self.triton_breaks_torch(),
            "the flag stops ComfyUI": self.flag in NEEDS_OF_FLAG
            and not self.works(NEEDS_OF_FLAG[self.flag]),
            "Triton fails, and Sage needs it": "sageattention" in self.packages
            and (stage == "import" or (stage and self.triton_runs_attention())),
            **{f"{name} does not import": self.import_error(name) for name in named},
        }
        return [trouble for trouble, is_there in found.items() if is_there]

    # What the doctor would see.

    def machine(self):
        gpus = (Gpu("GeForce", self.arch),) if self.arch else ()
        cuda, hip = self.cuda and "{}.{}".format(*self.cuda), "7.2" * ("rocm" in self.torch) or None
        torch = Torch(self.torch, cuda, hip, error=NO_DLL)
        if "torch" not in self.damaged:
            kernels = tuple(f"sm_{arch}" for arch in self.kernels())
            seen = gpus if self.sees_gpu() else ()
            torch = Torch(self.torch, cuda, hip, 91002, kernels, not self.windows, True, seen)
        python, starter = LAYOUTS[self.layout]
        flags = (self.flag,) if self.flag in NEEDS_OF_FLAG else ()
        environ = {"PROMPT": "$P$G"} if self.layout == "portable" else {}
        return Machine(
            "win_amd64" if self.windows else "linux_x86_64",
            (3, 12, 10),
            python,
            torch,
            gpus,
            "581.15" if gpus else None,
            (self.driver_cuda, 0) if gpus else None,
            dict(self.packages),
            environ | ({"CC": self.cc} if self.cc else {}),
            portable=self.layout == "portable",
            has_pip=self.has_pip,
            launch=Launch(None, (Launcher(starter, flags, self.layout == "desktop"),), True),
            inventory=self._inventory(),
        )

    def _trace(self, name, text, source):
        missing = re.search("No module named '(.+)'", text)
        inside = [name] if missing or not source else [name, source]
        frames = tuple(Frame(str(SITE / x / "__init__.py"), 1, "<module>") for x in inside)
        places = {"triton": str(SITE / "triton")} if source and self.triton else {}
        return Trace("", text, frames, missing[1] if missing else "", "", places)

    def _inventory(self):
        inventory = Inventory()
        listed = {"torch": self.torch, **self.packages}
        inventory.entries, inventory.all = [], [installed(*each) for each in listed.items()]
        return inventory

    def _package(self, distribution):
        name, version = distribution.replace("-", "_"), self.packages.get(distribution)
        if not version:
            return Package(name, distribution=distribution)
        build = version.partition("+")[2]
        facts = version, distribution, build, bool(build)
        if "torch" in self.damaged:
            return Package(name, "unknown", *facts)
        if error := self.import_error(distribution):
            return Package(name, "broken", *facts, trace=self._trace(name, *error))
        return Package(name, "working" if self.works(distribution) else "stub", *facts)

    def evidence(self):
        names = "sageattention", "flash_attn", "xformers", "comfy-kitchen", "bitsandbytes"
        packages = {package.name: package for package in map(self._package, names)}
        if self.triton_breaks_torch() and "torch" not in self.damaged:
            name = probes.COMPILER
            packages[name] = Package(
                name, "broken", trace=Trace("", "AttrsDescriptor", module="triton")
            )
        machine, needs = self.machine(), {"import": [], "C helper": []}
        if self.old_runtime:
            needs["import"] += triton_probe.old_runtimes(machine)
        if self.cc:
            needs["C helper"].append(triton_probe.bad_cc(machine))
        if not self.has_headers:
            needs["C helper"] += triton_probe.missing_headers(machine, Path("python_embeded"))
        if not (self.triton and self.arch):
            return Evidence(packages, needs=needs)
        stages, failed = ("import", "C helper", "ptxas", None), self.triton_fails_at()
        progress = Progress(stages[: stages.index(failed)], failed)
        return Evidence(packages, progress, needs, [Slot("ptxas", (), (), "ptxas")])

    def findings(self):
        return examination.advise(self.machine(), self.evidence())

    # Following advice.

    def _put(self, name, version):
        is_changed = self.packages.get(name, version) != version
        assert not (is_changed and name in self.added), f"{name} was advised, and then replaced"
        self.packages[name] = version
        self.added.add(name)
        self.damaged.discard("triton" if name.startswith("triton") else name)

    def _install_torch(self, wanted, index, force):
        tag = index.removeprefix("https://download.pytorch.org/whl/")
        version = wanted["torch"].removeprefix("==")
        assert version.endswith(f"+{tag}") and minor(version) in TORCH_INDEX[tag]
        assert force or version != self.torch, "pip would find it satisfied"
        if version != self.torch:
            assert minor(version) >= 7, "ComfyUI needs torch 2.7"
            assert minor(wanted["torchvision"]) == minor(version) + 15 and wanted["torchaudio"]
            assert "torch" not in self.added, "torch was advised, and then replaced"
        self.torch = version
        self.added.add("torch")
        self.damaged.discard("torch")
        self._bring_triton()

    def _install(self, words):
        force = "--force-reinstall" in words
        index = words.pop(words.index("--index-url") + 1) if "--index-url" in words else None
        wanted = [Requirement(word) for word in words if not word.startswith("-")]
        if index:
            return self._install_torch({r.name: str(r.specifier) for r in wanted}, index, force)
        for each in wanted:
            if each.name == "torch":
                assert each.specifier.contains(self.torch), "pip would replace torch"
                continue
            assert not (self.windows and each.name == "triton"), "PyPI has none for Windows"
            own = self.packages.get(each.name)
            if force or "--upgrade" in words or not (own and each.specifier.contains(own)):
                self._put(each.name, list(each.specifier.filter(PYPI[each.name]))[-1])

    def _run_script(self, triton_only):
        try:
            plan = planning.make(self.machine(), self.evidence(), triton_only)
        except planning.NoScript:
            assert self.has_what_it_installs(triton_only), (
                "the script was offered, and then refused"
            )
            return
        for install in plan.installs:
            if install.requirement.startswith("https://"):
                assert self.windows
                self._put("sageattention", unquote(install.requirement).split("-")[-4])
            else:
                self._install([install.requirement, "--force-reinstall"])
        self.has_headers |= bool(plan.headers)
        assert self.has_what_it_installs(triton_only), "the script's own check would fail"

    def _run(self, line, shell):
        assert shell == {"portable": "cmd", "linux": "sh"}.get(self.layout, "PowerShell")
        if shell == "cmd":
            assert not re.search(r"['<>&]", re.sub(r'"[^"]*"', "", line))
        if shell == "PowerShell":
            assert line[0] not in "'\"", "that is a parse error"
        words = shlex.split(line.removeprefix("& ").replace("\\", "/"))
        assert words.pop(0) == LAYOUTS[self.layout][0].replace("\\", "/")
        assert self.layout != "portable" or words.pop(0) == "-s"
        if words[1:3] == ["doctor", "--script"]:
            return self._run_script("--triton-only" in words)
        if words == ["-m", "ensurepip"]:
            self.has_pip = True
            return
        assert words[:2] == ["-m", "pip"] and self.has_pip
        if words[2] == "install":
            return self._install(words[3:])
        assert words[2:4] == ["uninstall", "-y"]
        for name in words[4:]:
            assert name not in self.added, f"{name} was advised, and then removed"
            self.packages.pop(name, None)
            self.damaged.discard(name)

    def follow(self, finding):
        """Whether there was anything to do."""
        fix, starter = str(finding.fix), LAYOUTS[self.layout][1]
        by_hand = {
            "flag": (None, self.flag and self.flag[2:] in fix and starter in fix),
            "cc": (None, "Remove CC from" in fix),
            "has_headers": (True, "python_3.12.7_include_libs.zip" in fix),
            "old_runtime": (False, "vc_redist.x64.exe" in fix),
            "driver_cuda": (13, "driver to 580 or later" in fix),
        }
        steps = {name: value for name, (value, is_said) in by_hand.items() if is_said}
        vars(self).update(steps)
        for line in finding.command.splitlines():
            self._run(line, finding.shell)
        return bool(steps or finding.command)
