"""Finding NVIDIA's driver on each kind of host, and listing it in an image's loader cache."""

import json
import os
import random
import subprocess

import pytest
from msgspec.structs import replace

from gpuyard.access import cdi
from gpuyard.access.host_files import HostFiles
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.access.loader_cache import HELPER_SOURCE, CacheUpdate, hook_path
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.libraries import Finder
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.requests import Gpus
from tests.support.driver_image import TRIPLE_FOLDER, build_library, build_root, real_libcuda
from tests.support.vendors.looking import edits_of, grants_of

HOST = BUILTIN_HOSTS["dgx-h100"]()
CARD, VERSION = HOST.devices[0], HOST.devices[0].driver_version
LIBRARIES = TRIPLE_FOLDER[1:]
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or os.uname().machine != "x86_64", reason="chroot needs root, on x86-64"
)


def mounts_of(sysfs):
    mounts = edits_of(sysfs, HOST, CARD).mounts
    return {path: source.removeprefix(str(sysfs.root)) for path, source in mounts.items()}


def absolute_link(sysfs, name, target):
    (path := sysfs.root / name).parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def test_debians_two_folders_and_absolute_links_under_a_sysroot(sysfs):
    current = f"{LIBRARIES}/nvidia/current"
    names = (f"{name}.so.{VERSION}" for name in ("libcuda", "libnvidia-ml", "libnvidia-opencl"))
    sysfs.write(current, **dict.fromkeys([*names, "libnvidia-nvvm70.so.4", "libcuda.so.535.1"], ""))
    sysfs.write(LIBRARIES, **dict.fromkeys([f"libnvidia-gpucomp.so.{VERSION}", "libc.so.6"], ""))
    sysfs.write("usr/lib/nvidia/current", **{"nvidia-smi": ""})
    for name, target in {
        "usr/bin/nvidia-smi": "/usr/lib/nvidia/current/nvidia-smi",
        f"{LIBRARIES}/libnvidia-ml.so.1": f"/{current}/libnvidia-ml.so.{VERSION}",
        f"{LIBRARIES}/libnvidia-opencl.so.1": f"/{current}/libnvidia-opencl.so.{VERSION}",
    }.items():
        absolute_link(sysfs, name, alternative := f"/etc/alternatives/{os.path.basename(name)}")
        absolute_link(sysfs, alternative[1:], target)
    assert edits_of(sysfs, HOST, CARD).cache_update.library_names == (
        *("libcuda.so", "libcuda.so.1", f"libnvidia-gpucomp.so.{VERSION}"),
        *("libnvidia-ml.so.1", "libnvidia-nvvm70.so.4", "libnvidia-opencl.so.1"),
    )
    mounts = mounts_of(sysfs)
    assert mounts["/usr/bin/nvidia-smi"] == "/usr/lib/nvidia/current/nvidia-smi"
    assert mounts[f"{TRIPLE_FOLDER}/libcuda.so.{VERSION}"] == f"/{current}/libcuda.so.{VERSION}"
    library = replace(VENDORS["nvidia"].library, names=("libnvidia-opencl.so.1",))
    found = Finder(str(sysfs.root)).find(library)
    assert found == f"{sysfs.root}/{current}/libnvidia-opencl.so.{VERSION}"


def test_a_folder_that_only_the_hosts_cache_knows_and_not_its_32_bit_twin(sysfs):
    sysfs.write("opt/nv/lib32", **{f"libcuda.so.{VERSION}": "\x7fELF\x01"})
    sysfs.write("opt/nv/lib", **{f"libcuda.so.{VERSION}": "\x7fELF\x02"})
    sysfs.write("opt/nv/bin", **{"nvidia-smi": ""})
    sysfs.write("opt/nv/vulkan/icd.d", **{"nvidia_icd.json": ""})
    assert mounts_of(sysfs) == {}
    cache = "".join(f"\0/opt/nv/{name}/libnvidia-ml.so.1" for name in ("lib32", "lib"))
    sysfs.write("etc", **{"ld.so.cache": cache + "\0"})
    mounts = mounts_of(sysfs)
    assert mounts["/usr/lib64/libcuda.so.1"] == f"/opt/nv/lib/libcuda.so.{VERSION}"
    assert mounts["/usr/bin/nvidia-smi"] == "/opt/nv/bin/nvidia-smi"
    assert mounts["/etc/vulkan/icd.d/nvidia_icd.json"] == "/opt/nv/vulkan/icd.d/nvidia_icd.json"


def test_the_common_imex_channel_and_the_cards_own_render_node(sysfs):
    sysfs.write("dev/nvidia-caps-imex-channels", channel0="", channel7="")
    sysfs.write("dev/dri", renderD128="", renderD129="")
    sysfs.write(f"sys/bus/pci/devices/{CARD.pci_address}/drm", renderD129="", card1="")
    nodes = edits_of(sysfs, HOST, CARD).nodes
    assert list(nodes) == ["/dev/nvidia-caps-imex-channels/channel0", "/dev/dri/renderD129"]


def test_on_wsl2_the_runtime_gives_all_and_cuda_chooses(sysfs):
    cards = tuple(replace(card, minor_number=None) for card in HOST.devices[:2])
    host = replace(HOST, devices=cards, simulated=False)
    sysfs.write("dev", dxg="")
    means = InjectionMethod(sysroot=str(sysfs.root), runtimes=("nvidia",))
    edits = container_edits(grants_of(cards[1]), Gpus(), host, means, privileged=False)
    variables = [edits.env[f"{name}_VISIBLE_DEVICES"] for name in ("NVIDIA", "CUDA")]
    assert (edits.runtime, list(edits.nodes), variables) == ("nvidia", ["/dev/dxg"], ["all", "1"])


def test_a_hook_is_not_put_where_others_could_replace_it(sysfs, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    helper = hook_path([f"{shared}/cdi", f"{tmp_path}/own"])
    assert helper == f"{tmp_path}/own/gpuyard-helper"
    sysfs.write("dev", nvidia0="")
    sysfs.write(LIBRARIES, **{f"libcuda.so.{VERSION}": ""})
    (spec,) = cdi.generate(HOST, HostFiles(HOST, str(sysfs.root), VENDORS), helper)
    path = cdi.write(spec, f"{shared}/cdi")
    assert os.access(helper, os.X_OK)
    assert not cdi.read_spec(path).is_stale
    os.unlink(helper)
    assert cdi.read_spec(path).is_stale


@pytest.fixture
def image(tmp_path):
    build_root(root := tmp_path / "bundle/root fs")
    build_library(root / LIBRARIES / "libcuda.so.1")
    return root


def run_hook(root, version=VERSION):
    """As a runtime does. The annotations are the user's, and must not redirect it."""
    decoy = {"annotations": {"bundle": "/absent", "root": '"path": "/absent"'}}
    (root.parent / "config.json").write_text(json.dumps(decoy | {"root": {"path": root.name}}))
    state = json.dumps(decoy | {"bundle": str(root.parent)}).encode()
    update = CacheUpdate(
        library_names=("libcuda.so.1",), driver_version=version, compat_folder="/compat"
    )
    subprocess.run([HELPER_SOURCE, *update.arguments("hook")], input=state, check=True)


def inside(root, *command):
    return subprocess.check_output(["chroot", root, *command], text=True)


@needs_root
@pytest.mark.parametrize("cache_format", ["new", "compat"])
def test_every_entry_of_the_image_still_loads_after_the_hook(image, cache_format):
    names = [f"lib{stem}.so.{at}" for stem in ("a", "cuda9", "cuda10", "z") for at in (2, 10)]
    for name in names:
        build_library(image / "opt/own" / name)
    if cache_format == "new":
        build_library(image / "opt/own/glibc-hwcaps/x86-64-v2/libown.so.1")
    (image / LIBRARIES / "libcuda.so.1").rename(image / "mounted")
    subprocess.run(["/sbin/ldconfig", "-c", cache_format, "-r", image], check=True)
    (image / "mounted").rename(image / LIBRARIES / "libcuda.so.1")
    listed, loaded = inside(image, "ldconfig", "-p"), inside(image, "probe", "libown.so.1", *names)
    run_hook(image)
    run_hook(image)
    lines = [line for line in inside(image, "ldconfig", "-p").splitlines() if "=>" in line]
    lines.remove(f"\tlibcuda.so.1 (libc6,x86-64) => {TRIPLE_FOLDER}/libcuda.so.1")
    assert lines == [line for line in listed.splitlines() if "=>" in line]
    assert inside(image, "probe", "libown.so.1", *names) == loaded


@needs_root
def test_a_damaged_cache_never_fails_the_hook(image):
    whole, dice = (image / "etc/ld.so.cache").read_bytes(), random.Random(0)
    for _ in range(200):
        damaged = bytearray(whole[: dice.choice([len(whole), dice.randrange(1, len(whole))])])
        for _ in range(8):
            damaged[dice.randrange(len(damaged))] = dice.choice([0, 1, 255])
        (image / "etc/ld.so.cache").write_bytes(damaged)
        run_hook(image)
    assert not list(image.glob(".gpuyard*"))


@needs_root
def test_an_images_absolute_link_is_followed_inside_the_image(image, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (own := image / str(outside).lstrip("/")).parent.mkdir(parents=True)
    (image / "etc").rename(own)
    (image / "etc").symlink_to(outside)
    run_hook(image)
    assert list(outside.iterdir()) == []
    assert b"libcuda.so.1" in (own / "ld.so.cache").read_bytes()


@needs_root
@pytest.mark.e2e
def test_a_newer_libcuda_is_used_only_on_the_branches_that_its_note_lists(image):
    library = real_libcuda()
    note = subprocess.check_output(["readelf", "-p", ".note.cuda.fwd_compatibility", library])
    branches = json.loads(note[note.index(b"{") :])["driver"]
    (image / "compat").mkdir()
    (image / "compat" / library.name).write_bytes(library.read_bytes())
    own_version, cache = library.name.partition(".so.")[2], image / "etc/ld.so.cache"
    original = cache.read_bytes()
    for version, is_used in {
        f"{branches[0]}.1": True,
        f"{branches[0] + 1}.1": False,
        own_version: False,
    }.items():
        cache.write_bytes(original)
        run_hook(image, version)
        assert ("/compat/" in inside(image, "ldconfig", "-p")) == is_used, version
