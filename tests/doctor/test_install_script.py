"""What the install script does on each machine, and real runs of it under sh."""

import os
import shutil
import signal
import subprocess
import sysconfig
import venv
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
from attention_router.kernels import installed
from attention_router.messages.message import say
from attention_router.runtime import cli
from attention_router.runtime.doctor import builds, triton_probe, wheels
from attention_router.runtime.doctor.examination import Examination
from attention_router.runtime.doctor.installer import install_script, planning
from attention_router.runtime.doctor.installer.install_script import NoScript
from attention_router.runtime.doctor.inventory import Inventory
from attention_router.runtime.doctor.machine import declared_triton
from support import installing, machines, pack
from support.machines import windows
from support.said import within

# A small wheel that is the real Triton once it is imported.
LINKED = """__path__, __file__ = [{real!r}], {real!r} + "/__init__.py"
exec(compile(open(__file__).read(), __file__, "exec"))"""


def stock(arch=89, version="2.10.0", cuda="13.0", **changes):
    torch = {"version": f"{version}+cu{cuda.replace('.', '')}", "cuda": cuda}
    return windows(arch, torch, **{"packages": {"setuptools": "80.9"}, **changes})


def no_headers(machine):
    return triton_probe.missing_headers(machine, Path("python_embeded"))


def nothing(_machine):
    return []


def unspellable(_machine):
    return [triton_probe.stopped("awkward-path", "D:\\工具", say("triton.move_comfyui"))]


def plan_for(machine, lacking=no_headers):
    needs = {"C helper": list(lacking(machine))}
    return planning.make(machine, machines.evidence(machine, needs=needs))


@pytest.mark.parametrize(
    ("machine", "triton", "wheel"),
    [
        (stock(120, "2.14.1"), ">=3.8,<3.9", "cu130torch2.10.0andhigher.post6-cp310"),
        (stock(89, "2.11.0", "12.6"), ">=3.6,<3.7", "cu128torch2.10.0andhigher.post6-cp310"),
        (stock(86, "2.9.0"), ">=3.5,<3.6", "cu130torch2.9.1.post6-cp310"),
        (stock(120, "2.8.0", "12.9"), ">=3.4,<3.5", "cu128torch2.8.0.post3-cp39"),
        (stock(75, "2.6.0", "12.4"), ">=3.2,<3.3", "cu126torch2.6.0.post3-cp39"),
    ],
)
def test_each_machine_gets_its_triton_its_wheel_and_the_headers(machine, triton, wheel):
    plan = plan_for(machine)
    first, link = (install.requirement for install in plan.installs)
    assert first == f"triton-windows{triton}" and link.endswith(f"%2B{wheel}-abi3-win_amd64.whl")
    assert link.startswith(f"{builds.WINDOWS_RELEASES}/download/v2.2.0-windows.post")
    assert wheels.overall(wheels.judge(machine, link)[1]) is True
    assert plan.headers.endswith("/python_3.12.7_include_libs.zip")
    assert planning.describe(machine, plan)[-1].code == "install.verified"


@pytest.mark.parametrize("platform", ["win_amd64", "linux_x86_64"])
def test_pip_is_given_the_hash_of_the_file_for_this_python_and_system(platform):
    sums = Path(builds.__file__).with_name("SHA256SUMS.txt").read_text().splitlines()
    files = dict(line.split() for line in sums if not line.startswith("#"))
    for torch, python in [(f"2.{minor}.0", 12) for minor in range(4, 15)] + [("2.14.1", 14)]:
        machine = stock(86, torch, platform=platform, python=(3, python, 0), packages={})
        machine = replace(machine, packages={"bitsandbytes": "0.45.0"})
        plan = planning.make(machine, machines.evidence(machine), triton_only=True)
        lines = [builds.pinned(machine, each.requirement) for each in plan.installs]
        chosen = [files[line.partition("sha256:")[2]] for line in lines]
        assert f"-cp3{python}-" in chosen[0] and chosen[0].startswith("triton")
        assert all(file.endswith(("any.whl", f"{platform[-6:]}.whl")) for file in chosen)
    assert all(len(bytes.fromhex(digest)) == 32 for digest in files)


def test_a_download_with_no_known_hash_is_named():
    machine = stock(python=(3, 11, 9))
    named = planning.describe(machine, plan := plan_for(machine))[-1]
    assert (named.code, named.values) == ("install.unverified", {"downloads": (plan.headers,)})


def declaring(release, **changes):
    machine = stock(version="2.16.0", **changes)
    return replace(machine, torch=replace(machine.torch, triton=release))


@pytest.mark.parametrize(
    ("line", "release"),
    [
        ('triton~=3.9.0; platform_system == "Linux" and python_version < "3.15"', (3, 9)),
        ("pytorch-triton==3.10.0+git1a2b3c", (3, 10)),
        ('triton (==3.1.0) ; platform_system == "Linux"', (3, 1)),
        ("pytorch-triton-rocm==3.9.0", ()),
    ],
)
def test_the_triton_that_torch_declares_is_read(line, release, tmp_path, monkeypatch):
    installing.write(tmp_path, installing.package("torch", "2.16.0", "", requires=["sympy", line]))
    monkeypatch.syspath_prepend(tmp_path)
    assert declared_triton(Inventory()) == release


def test_a_torch_newer_than_the_table_gets_the_triton_that_it_declares():
    on_linux = declaring((3, 9), platform="linux_x86_64")
    assert plan_for(on_linux, nothing).installs[0].requirement == "triton>=3.9,<3.10"
    assert machines.advice(declaring((3, 8)))["sage-2-absent"].offers_script


@pytest.mark.parametrize(
    ("release", "why"), [((3, 9), "install.triton_awaited"), ((), "install.triton_unknown")]
)
def test_where_no_such_triton_is_known_the_doctor_offers_no_script(release, why):
    found = machines.advice(declaring(release))
    assert found["sage-2-absent"].fix.code == why
    assert not any(finding.command or finding.severity != "info" for finding in found.values())


def test_asked_for_by_name_the_script_tries_for_a_triton_that_may_have_come_since():
    told = within(planning.describe(machine := declaring((3, 9)), plan_for(machine)))
    assert told["install.unverified"] == {"downloads": ("triton-windows>=3.9,<3.10",)}
    assert "install.triton_awaited" in told


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (stock(75), "install.turing"),
        (windows(), "install.triton_already"),
    ],
)
def test_triton_alone_is_refused_where_it_would_add_nothing(machine, reason):
    assert planning.refusal(machine, machines.evidence(machine), triton_only=True).code == reason


def test_a_package_that_triton_would_break_is_updated_with_it():
    machine = stock(86, "2.7.1", "12.8", packages={"bitsandbytes": "0.45.0"})
    wanted = [install.requirement for install in plan_for(machine).installs]
    assert wanted[1:3] == ["setuptools", "bitsandbytes>=0.45.1"]


@pytest.mark.parametrize(
    ("machine", "needs", "reason"),
    [
        (stock(version="2.4.1", cuda="12.4"), nothing, "install.no_wheel"),
        (stock(version="2.7.1", cuda="11.8"), nothing, "install.no_wheel"),
        (stock(version="2.99.0"), nothing, "install.triton_unknown"),
        (stock(75), nothing, "install.turing"),
        (stock(61), nothing, "install.old_gpu"),
        (windows(torch={"hip": "7.2", "cuda": None}), nothing, "install.no_gpu"),
        (windows(torch={"cuda": None}), nothing, "torch.cpu_only"),
        (stock(python=(3, 14, 0)), no_headers, "triton.copy_headers"),
        (stock(environ={"CC": "cl"}), lambda pc: [triton_probe.bad_cc(pc)], "triton.remove_cc"),
        (stock(), unspellable, "triton.move_comfyui"),
        (windows(), nothing, "install.already"),
    ],
)
def test_where_nothing_fits_it_says_why(machine, needs, reason):
    with pytest.raises(NoScript) as refusal:
        plan_for(machine, needs)
    assert reason in within(refusal.value.args)


@pytest.fixture
def ask(monkeypatch, capsys):
    """Runs `doctor --script` on a described machine."""

    def run(machine, *words):
        examined = Examination(machine, {}, [], machines.evidence(machine))
        monkeypatch.setattr(install_script.machine, "in_full", lambda: machine)
        monkeypatch.setattr(install_script, "examine", lambda _: examined)
        return cli.main(["doctor", "--script", *map(str, words)]), "".join(capsys.readouterr())

    return run


def test_the_command_writes_a_bat_file_and_replaces_only_its_own(ask, tmp_path):
    assert ask(stock(), tmp_path)[0] == ask(stock(), tmp_path / "install-sage")[0] == 0
    (script,) = tmp_path.glob("install*")
    lines = script.read_bytes().split(b"\r\n")
    assert script.name == "install-sage.bat" and lines[0] == b"@echo off" and len(lines) < 100
    script.write_text("python main.py")
    status, said = ask(stock(), script)
    assert status == 2 and "exists already" in said and script.read_text() == "python main.py"
    status, said = ask(stock(), tmp_path / "absent" / "a.bat")
    assert status == 2 and "cannot be written" in said


def test_where_no_wheel_fits_the_command_writes_only_the_script_for_triton(ask, tmp_path):
    status, said = ask(stock(version="2.4.1", cuda="12.4"), tmp_path, "--triton-only")
    assert status == 0 and "Triton 3.1" in said and "Sage" not in said
    assert b"plan --triton-only" in (tmp_path / "install-triton.bat").read_bytes()
    status, said = ask(stock(version="2.4.1", cuda="12.4"), tmp_path / "a.bat")
    assert status == 1 and "No known wheel" in said and not (tmp_path / "a.bat").exists()


@pytest.mark.parametrize(
    ("state", "known", "says"),
    [
        ("working", ["old"], None),
        ("working", [], "new problem"),
        ("unverified", ["old"], "not work"),
    ],
)
def test_the_check_asks_for_a_working_sage_and_no_new_problem(state, known, says):
    report = {
        "backends": [{"name": "sage", "state": state, "detail": ""}],
        "findings": [{"id": "old", "severity": "error", "summary": ""}],
    }
    failure = install_script.failure(report, known)
    assert says in failure if says else failure is None


class Linux:
    """A virtual environment in an awkward folder, with the real Triton and a broken Sage."""

    def __init__(self, folder, server):
        venv.create(folder / "venv", symlinks=True)
        self.python, self.script = folder / "venv/bin/python", folder / "install-sage.sh"
        self.site = Path(sysconfig.get_path("platlib", vars={"platbase": folder / "venv"}))
        for name in ("pip", "packaging", "triton"):
            metadata = next(f for f in distribution(name).files if f.name == "METADATA")
            for path in (installed.location(name), Path(metadata.locate()).parent):
                (self.site / path.name).symlink_to(path)
        installing.describe_torch(self.site, "2.14.1+cu130", "13.0")
        installing.write(self.site, installing.package("sageattention", "2.2.0", "1 / 0"))
        described = {"described.py": installing.SELF_TEST, "described.pth": "import described"}
        installing.write(self.site, described)
        self.server = server
        basics = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self.environment = basics | server.pip_variables(os.devnull)
        self.router = router = pack.copy_to(folder / "attention-router")
        self.written = self.start(self.python, router, "doctor", "--script", folder).communicate()

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(
            command, env=self.environment, text=True, start_new_session=True, **pipes
        )

    def offer(self, source):
        wheel = installing.zipped(installing.package("sageattention", "1.0.6", source))
        self.server.files["/sageattention-1.0.6-py3-none-any.whl"] = wheel
        self.server.publish(self.router)

    def run(self, answer="y\n"):
        child = self.start(self.script)
        return child.communicate(answer)[0], child.returncode

    @contextmanager
    def paused_at(self, start):
        """A run that has just printed a line with this start."""
        with self.start(self.script) as child:
            if start == "Checking":
                print("y", file=child.stdin, flush=True)
            assert any(line.startswith(start) for line in child.stdout)
            yield child

    def stop_while_checking(self, how):
        with self.paused_at("Checking") as child:
            os.killpg(child.pid, how)
            return child.stdout.read()

    def snapshot(self):
        return installing.snapshot(self.site)

    def backed_up(self):
        (backup,) = self.site.glob("sage-backup-*")
        return installing.snapshot(backup)


@pytest.fixture
def linux(tmp_path):
    if os.name == "nt" or not installed.version("triton").startswith("3.8"):
        pytest.skip("it needs Linux and Triton 3.8")
    with installing.serving() as server:
        made = Linux(tmp_path / f"{installing.AWKWARD} `id`", server)
        assert "SageAttention 1.0.6" in made.written[0], made.written
        yield made


def sage_in(snapshot):
    return {name: each for name, each in snapshot.items() if name.startswith("sageattention")}


def test_under_sh_each_failure_leaves_all_as_it_was_and_then_it_succeeds(linux):
    before = linux.snapshot()

    def assert_unchanged(outcome, *words):
        assert outcome[1] == 1 and all(word in outcome[0] for word in words), outcome
        assert linux.snapshot() == before

    listed = "backup: sageattention, sageattention-2.2.0.dist-info."
    assert_unchanged(linux.run(""), "never changes torch", str(linux.python), listed)
    assert linux.server.asked == []
    assert_unchanged(linux.run(), "The download failed")
    linux.offer(installing.WORKING_SAGE)
    (name,) = linux.server.files
    linux.server.files[name] = installing.zipped(installing.package("sageattention", "1.0.6", ""))
    assert_unchanged(linux.run(), "DO NOT MATCH THE HASHES", "published SHA-256")
    linux.offer(installing.BROKEN_SAGE)
    assert_unchanged(linux.run(), "importing _fused", "back as they were")
    linux.offer(installing.WORKING_SAGE)
    assert_unchanged((linux.stop_while_checking(signal.SIGHUP), 1), "back as they were")
    linux.stop_while_checking(signal.SIGKILL)
    cut_off = linux.snapshot()
    assert "was cut off" in linux.run("n\n")[0] and linux.snapshot() == cut_off != before
    assert_unchanged(linux.run("y\nn\n"), "was cut off", "back as they were")
    said, status = linux.run()
    assert status == 0 and "installed and works" in said, said
    (backup,) = linux.site.glob("sage-backup-*")
    assert str(backup) in said and linux.backed_up() == sage_in(before)
    changed = {name.split("/")[0] for name, _ in before.items() ^ linux.snapshot().items()}
    assert changed - {backup.name} == {
        f"sageattention{end}" for end in ("", "-2.2.0.dist-info", "-1.0.6.dist-info")
    }


def test_triton_alone_is_undone_if_it_fails_and_then_the_real_one_is_installed(linux):
    real = installed.location("triton")
    entry_points = distribution("triton").read_text("entry_points.txt")
    installing.write(linux.site, {"sageattention/__init__.py": installing.BROKEN_SAGE})
    for path in linux.site.glob("triton*"):
        path.unlink()
    linux.start(
        linux.python, linux.router, "doctor", "--script", linux.script, "--triton-only"
    ).wait()
    before = linux.snapshot()
    for source, says in (("", "back as they were"), (LINKED.format(real=str(real)), "and works")):
        assert linux.snapshot() == before
        backends = {"triton-3.8.0.dist-info/entry_points.txt": entry_points}
        wheel = installing.zipped(installing.package("triton", "3.8.0", source) | backends)
        linux.server.files["/triton-3.8.0-py3-none-any.whl"] = wheel
        if source:  # the first time it knows no hash, and says so
            linux.server.publish(linux.router)
        else:
            (linux.router / "runtime/doctor/SHA256SUMS.txt").write_text("")
        said, status = linux.run()
        assert says in said and status == (not source), said
        assert ("NOT VERIFIED" in said.partition("type y")[0]) == (not source)
    assert sage_in(linux.snapshot()) == sage_in(before) and (linux.site / "triton").is_dir()


def test_a_sage_that_was_built_after_the_script_was_made_stays(linux):
    linux.offer(installing.WORKING_SAGE)
    installing.build_by_hand(linux.site)
    installing.write(linux.site, {"sage-0123abcd.tmp/old/triton/a.py": "an earlier release's"})
    built = linux.snapshot()
    said, _ = linux.run()
    assert "2.2.1 is installed already" in said and "sage-0123abcd.tmp/old" in said
    assert linux.snapshot() == built and linux.server.asked == []


def test_so_does_one_that_was_built_while_it_asked_and_a_second_window_is_refused(linux):
    linux.offer(installing.WORKING_SAGE)
    with linux.paused_at("If anything fails") as child:
        assert "in another window" in linux.run()[0]
        installing.build_by_hand(linux.site)
        built = linux.snapshot()
        said = child.communicate("y\n")[0]
    assert child.returncode == 1 and "have changed since" in said and linux.snapshot() == built


def test_so_does_one_that_was_built_after_a_killed_run_and_the_backup_is_kept(linux):
    linux.offer(installing.WORKING_SAGE)
    before = linux.snapshot()
    linux.stop_while_checking(signal.SIGKILL)
    installing.build_by_hand(linux.site)
    built = sage_in(linux.snapshot())
    said, _ = linux.run("y\ny\n")
    assert "was not undone" in said and "as they were" not in said and "sage-backup-" in said
    assert sage_in(linux.snapshot()) == built and linux.backed_up() == sage_in(before)


def test_a_python_that_has_lost_its_pip_gets_a_temporary_one(linux):
    pytest.importorskip("ensurepip")
    for link in linux.site.glob("pip*"):
        link.unlink()
    linux.offer(installing.WORKING_SAGE)
    said, status = linux.run()
    assert status == 0 and not [*linux.site.glob("pip*"), *linux.site.glob("*.tmp")], said


def test_a_script_whose_pack_has_gone_says_so(linux):
    shutil.rmtree(linux.script.with_name("attention-router"))
    said, status = linux.run()
    assert status == 1 and "Make a new one" in said
