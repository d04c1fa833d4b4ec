"""The library in programs that care nothing for it, and programs that cannot load it."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import gpuyard
import hatch_build
from tests.support import gpu
from tests.support.cli import GPUYARD, Cli, eventually
from tests.support.compiler import ZIG
from tests.support.scenarios import Result, job_words
from tests.support.shares import Rig
from tests.support.team import ALICE

NATIVE = Path(gpuyard.__file__).with_name("_native")
both_apis = pytest.mark.parametrize("api", ["cuda", "hip"])


def compile_c(name, source, *flags):
    Path(f"{name}.c").write_text(source)
    subprocess.run([*ZIG, "-O2", "-D_GNU_SOURCE", "-o", name, f"{name}.c", *flags], check=True)
    return os.path.abspath(name)


@pytest.fixture
def static_program():
    """gpuyard's own helper has no loader. With no arguments it just fails."""
    return str(NATIVE / "helper")


@both_apis
def test_it_needs_only_public_symbols_of_glibc_2_17(api):
    data = (NATIVE / f"libgpuyard-{api}.so").read_bytes()
    versions = set(re.findall(rb"GLIBC_([\w.]+)", data))
    assert max(tuple(map(int, each.split(b"."))) for each in versions) == (2, 17)


def test_it_builds_for_the_other_architecture(tmp_path):
    other = "aarch64" if os.uname().machine == "x86_64" else "x86_64"
    assert len(hatch_build.compile_all(other, tmp_path)) == len(list(tmp_path.iterdir())) == 4


def test_its_layouts_and_constants_are_those_of_nvidias_headers():
    includes = gpu.include_flag("nvidia-cuda-runtime", "cuda.h"), f"-I{hatch_build.ROOT}"
    includes += (gpu.include_flag("nvidia-nvml-dev", "nvml.h"),)
    source = Path(__file__).with_name("layouts.c")
    subprocess.run([*ZIG, *includes, "-O2", "-c", "-o", "layouts.o", source], check=True)


def test_its_hooks_have_the_versions_and_arguments_of_nvidias_typedefs():
    header = Path(gpu.include_flag("nvidia-cuda-runtime", "cuda.h")[2:], "cudaTypedefs.h")
    typedefs = dict(re.findall(r"PFN_(\w+)\)\((.*?)\);", header.read_text()))
    ours = {
        f"{name}_v{since}{'_ptsz' * (flag == 2)}": parameters
        for _, name, since, flag, parameters in gpu.cuda_hooks()
    }

    def widths(parameters):
        narrow = r"(unsigned|int|unsigned int|CUdevice(_v1)?|CUlimit|CUmemAllocationType) \w+"
        return [bool(re.fullmatch(narrow, each.strip())) for each in parameters.split(",")]

    assert len(ours) > 60
    assert {key: widths(text) for key, text in ours.items()} == {
        key: widths(typedefs[key]) for key in ours
    }
    # Every version of a hooked name is hooked, but for those of 32-bit CUDA before 3.2.
    names = {key.rpartition("_v")[0] for key in ours}
    missed = {key for key in typedefs if key.rpartition("_v")[0] in names} - set(ours)
    assert {key.rpartition("_v")[2] for key in missed} == {"2000"}


def test_other_libraries_rtld_next_and_dlerror_are_as_they_were(rig):
    wrapper = """
#include <dlfcn.h>
int getpid(void) { return ((int (*)(void))dlsym(RTLD_NEXT, "getpid"))() ? 77 : 0; }
"""
    main = r"""
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    void *self = dlopen(NULL, RTLD_NOW);
    errno = EDOM;
    printf("%d %d", getpid(), ((int (*)(void))dlsym(RTLD_NEXT, "getpid"))());
    printf(" %d", !dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") && dlerror() && !dlerror());
    printf(" %d", !dlsym(self, "nvmlDeviceGetMemoryInfo") && dlerror());
    printf(" %d\n", dlsym(self, "cuserid") && !dlerror() && errno == EDOM);
}
"""
    library = compile_c("libwrapper.so", wrapper, "-shared", "-fPIC")
    # One wrapper comes after the limiter, and one before.
    for flags, linked in (((), [library]), (("-e", f"LD_PRELOAD={library}"), [])):
        program = compile_c("main", main, "-ldl", *linked)
        assert rig.cli("run", *rig.flags(), *flags, program).stdout == "77 77 1 1 1\n"


DEEPLY_BOUND = """
#include <dlfcn.h>
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, unsigned long);
#ifdef LINKED
#define CALL(name, ...) name(__VA_ARGS__)
#else
#define CALL(name, ...) \\
    ((__typeof__(name) *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__)
#endif
int take(unsigned long mib) {
    void *context, *address;
    CALL(cuInit, 0), CALL(cuDevicePrimaryCtxRetain, &context, 0), CALL(cuCtxSetCurrent, context);
    return CALL(cuMemAlloc_v2, &address, mib << 20);
}
"""


@pytest.mark.parametrize(
    ("is_linked", "steps"),
    [
        (False, "open(name, RTLD_NOW)"),
        (True, 'open("libcuda.so.1", RTLD_LAZY) and open(name, RTLD_NOW)'),
        (True, "open(name, RTLD_LAZY)"),
    ],
    ids=["by dlsym", "linked, after the driver", "linked, and lazily"],
)
def test_a_library_that_is_opened_with_deep_binding_is_held(rig, is_linked, steps):
    linking = ("-DLINKED", "-Wl,-z,lazy", rig.standins / "libcuda.so.1") if is_linked else ()
    library = compile_c("libdeep.so", DEEPLY_BOUND, "-shared", "-fPIC", "-ldl", *linking)
    main = f"""
#include <dlfcn.h>
#include <iso646.h>
#include <stdio.h>
void *last;
#define open(name, flags) (last = dlopen(name, flags | RTLD_DEEPBIND))
int main(int count, char **words) {{
    const char *name = words[1];
    if (!({steps})) return puts(dlerror());
    int (*take)(unsigned long) = dlsym(last, "take"), first = take(600);
    printf("%d %d\\n", first, take(600));
}}
"""
    words = "-e", f"LD_LIBRARY_PATH={rig.standins}", compile_c("main", main, "-ldl"), library
    assert rig.cli("run", *rig.flags(), *words).stdout == "0 2\n"


def test_dlopen_still_searches_where_its_caller_says(rig, tmp_path):
    (tmp_path / "own").mkdir()
    compile_c("own/libinner.so", "int inner;", "-shared", "-fPIC")
    source = '#include <dlfcn.h>\nint find(int flags) { return !!dlopen("libinner.so", flags); }'
    outer = compile_c("libouter.so", source, "-shared", "-fPIC", "-ldl", "-Wl,-rpath,$ORIGIN/own")
    code = f"import ctypes; print(ctypes.CDLL('{outer}').find(2))"
    assert rig.cli("run", *rig.flags(), "--", sys.executable, "-c", code).stdout == "1\n"


def test_file_capabilities_show_none_for_a_user_who_gains_them(member, cards):
    program = shutil.copy("/bin/true", cards)
    # Revision 2, effective, with CAP_NET_RAW permitted.
    os.setxattr(program, "security.capability", struct.pack("<5I", 0x2000001, 1 << 13, 0, 0, 0))
    isolation, note = isolation_of(member(ALICE), program)
    assert (isolation, "file capabilities" in note) == ("none", True)


@both_apis
def test_it_does_nothing_in_a_process_that_uses_no_gpu(rig, api):
    script = "umask; ls /proc/self/fd; grep -E '^(Sig[BIC]|Threads|syscw)' /proc/self/status"
    script += "; grep -c /usage/ /proc/self/maps; cat /no/such"
    bare = rig.cli("run", "sh", "-c", script, status=1)
    held = rig.cli("run", *rig.flags(api), "sh", "-c", script, status=1)
    assert (held.stdout, held.stderr) == (bare.stdout, bare.stderr)
    assert "libgpuyard" in rig.cli("run", *rig.flags(api), "cat", "/proc/self/maps").stdout


def test_its_thread_takes_no_signals_and_it_changes_no_handler_or_umask(rig):
    running = rig.start("spin kernel 100 0.2 pause", "--gpu-compute", "50")
    running.line(), running.until_pause()

    def fields(path):
        return dict(
            line.split(":\t")
            for line in (path / "status").read_text().splitlines()
            if ":\t" in line
        )

    main, meter = map(
        fields,
        sorted(
            Path(f"/proc/{running.pid}/task").iterdir(), key=lambda p: int(p.name) != running.pid
        ),
    )
    ordinary = (1 << 31) - 1
    assert (int(main["SigBlk"], 16), int(main["SigCgt"], 16) & ordinary) == (0, 0)
    assert int(meter["SigBlk"], 16) & ordinary == ordinary - (1 << 8) - (1 << 18)
    assert main["Umask"] == fields(Path("/proc/self"))["Umask"]


def test_a_library_with_much_thread_storage_loads_beside_the_audit_library(rig):
    source = (
        '__attribute__((tls_model("initial-exec"))) __thread char b[4096]; char *f() { return b; }'
    )
    library = compile_c("libgreedy.so", source, "-shared", "-fPIC")
    variables = "-e", f"LD_PRELOAD={library}", "-e", "GLIBC_TUNABLES=glibc.malloc.check=0"
    result = rig.cli("run", *rig.flags("hip"), *variables, "printenv", "GLIBC_TUNABLES")
    assert result.stdout.endswith(":glibc.malloc.check=0\n")


def isolation_of(cli, *words):
    (grant,) = json.loads(cli("run", "--dry-run", "--gpu-memory", "1Gi", *words).stdout)["grants"]
    return grant["isolation"], grant["isolation_note"]


def test_isolation_is_library_only_where_the_library_loads(cli, static_program, tmp_path):
    musl = compile_c("musl", "int main() {}", "-Wl,--dynamic-linker=/lib/ld-musl-x.so.1")
    scripts = {"ok": "/usr/bin/env sh", "static": static_program, "through": f"/usr/bin/env {musl}"}
    for name, line in scripts.items():
        (tmp_path / name).write_text(f"#!{line}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copy("/bin/true", "setuid")
    os.chmod("setuid", 0o4755)
    for words in (
        ["true"],
        ["./ok"],
        ["env", "-u", "X", "A=1", sys.executable],
        ["env", "-vS", "A=1 LD_PRELOAD=${LD_PRELOAD}:x true"],
        ["env", "--unset=LD_AUDIT", "--chdir", "/", "--", "true"],
    ):
        assert isolation_of(cli, *words) == ("library", "")
    for words, why in (
        ([static_program], "statically linked"),
        (["./static"], "statically linked"),
        ([musl], "uses musl"),
        (["./through"], "uses musl"),
        (["./setuid"], "changes its user"),
        (["env", "-i", "true"], "removes the variable"),
        (["env", "-vi", "true"], "removes the variable"),
        (["env", "--unset", "LD_PRELOAD", "true"], "removes the variable"),
        (["env", "-S", "LD_PRELOAD= true"], "removes the variable"),
        (["env", f"-SA=1 {static_program}"], "statically linked"),
        (["setpriv", "--reuid=1", "true"], "changes its user"),
        (["--isolation", "none", "true"], "isolation none"),
    ):
        isolation, note = isolation_of(cli, *words)
        assert (isolation, why in note) == ("none", True)
    amd = "--vendor", "amd", "env"
    cli.env["GPUYARD_SIMULATE"] = "mixed"
    assert isolation_of(cli, *amd, "LD_PRELOAD=", "true")[0] == "library"
    assert isolation_of(cli, *amd, "-uLD_AUDIT", "true")[0] == "none"
    cli.env["GPUYARD_HOME"] = str(tmp_path / "with space")
    assert "would split it" in isolation_of(cli, "true")[1]
    assert "LD_PRELOAD" not in cli("run", "--gpu-memory", "1Gi", "env").stdout


def test_a_program_that_cannot_load_it_runs_and_says_so_unless_it_is_required(cli, static_program):
    flags = "--name", "w", "--gpu-memory", "1Gi"
    assert "not enforced: " in cli("run", *flags, static_program, status=None).stderr
    assert cli.json("get", "w")["grants"][0]["isolation"] == "none"
    cli("rm", "w")
    cli.hold("all", "--gpus", "all")
    refused = cli("run", *flags, "--isolation", "library", static_program, status=125)
    assert "cannot be enforced: " in refused.stderr
    assert list(cli.states("--all")) == ["all"]


def test_an_installation_without_a_readable_library(cli, tmp_path):
    shutil.copytree(NATIVE.parent, "gpuyard", ignore=shutil.ignore_patterns("*.so"))
    broken = Cli(tmp_path, cli.env, [sys.executable, "-m", "gpuyard"])
    assert "no readable limiter" in isolation_of(broken, "true")[1]
    broken("run", "--gpu-memory", "1Gi", "--isolation", "library", "true", status=125)


def test_isolation_none_only_books(rig):
    assert rig.lines("take plain 4096", "--isolation", "none") == ["1 0"]


def test_what_a_share_submits_has_its_own_limits_or_none(rig):
    inner = GPUYARD, "run", "--device", "nvidia:1"
    script = f'{" ".join(inner)} "$@"; {" ".join(inner)} --gpu-memory 2Gi "$@"'
    words = "sh", "-c", script, "sh", *rig.client("info")
    lines = rig.cli("run", *rig.flags(), *words).stdout.splitlines()
    assert [line.split()[2] for line in lines] == ["81920", "2048"]


@pytest.mark.parametrize("has_keeper", [True, False])
def test_a_shares_files_go_with_it_however_it_ends(rig, has_keeper):
    def left():
        return [*rig.cli.in_state("shares/*"), *rig.cli.in_state("ledger/neighbours/*/*")]

    rig.lines("info")
    assert left() == []
    code = "import gpuyard as g; kept = g.Yard().reserve(g.Gpus(memory='1Gi')); print(); input()"
    holder = Cli(rig.cli.folder, rig.cli.env, [sys.executable, "-c"]).start(code)
    with holder:
        holder.stdout.readline()
        assert len(left()) == 2
        if not has_keeper:
            eventually(lambda: rig.cli.in_state("watched"))
            rig.cli.kill_keeper()
        holder.kill()
    if has_keeper:
        eventually(lambda: left() == [])
    else:
        rig.cli("ps")
        assert left() == []


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_it_is_clean_under_sanitizers(cli, cards, tmp_path, sanitizers):
    """An audit library cannot have them, so HIP's core is checked as CUDA's."""
    if not shutil.which("gcc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs gcc")
    compiler = "gcc", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g", "-O1"
    limiter = hatch_build.limiter_arguments("cuda")
    subprocess.run([*compiler, "-Werror", "-o", "checked.so", *limiter], check=True)
    rig = Rig(cli, gpu.build(tmp_path, compiler, ["cuda"]), cards)
    cli.hold("neighbour", *rig.flags(), "--gpu-compute", "50")
    two = "--gpus", "2", "--device", "nvidia:0,nvidia:1", "--gpu-memory", "1Gi"
    cli.hold("w", *two, "--gpu-compute", "30", "--strict-compute")
    (folder,) = [
        p.parent.parent for p in cli.in_state("limits/limits") if b"compute=30" in p.read_bytes()
    ]
    shutil.copy("checked.so", folder / "limits")
    name = "libasan.so" if "address" in sanitizers else "libtsan.so"
    runtime = subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
    kinds = "plain managed pitched async pool array array3d mipmap vmm mapped graph"
    commands = " ".join(f"fill {kind} 256 info free" for kind in kinds.split())
    commands += " spin graph 2000 0.3 spin ex 100 0.3 churn 4 2 reset spin sync 500 0.3 info"
    preload = f"LD_PRELOAD={runtime}:{folder}/limits/checked.so"
    for route in ("linked", "per-thread"):
        # Older runtimes cannot cope with as much randomness in addresses as new kernels give.
        words = "setarch", "-R", "env", preload, *rig.client(commands, route=route)
        result = cli("exec", "w", "--", *words)
        lines = result.stdout.splitlines()
        assert (lines[0], lines[-1], result.stderr) == ("3 2", "960 960 1024", "")
    job = job_words({"devices": 2, "ranks": 2, "frees": 1, "from_ms": 0, "until_ms": 1500})
    result = cli("exec", "w", "--", "setarch", "-R", "env", preload, tmp_path / "job", *job)
    assert (Result.parse(result.stdout).steps > 0, result.stderr) == (True, "")
