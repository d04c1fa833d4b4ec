"""What a vendor's row can say."""

import re
from typing import Any

from msgspec import Struct


class Library(Struct, frozen=True, kw_only=True):
    """A detector's library, and where it is if not on the loader's path."""

    names: tuple[str, ...]
    # One that starts with a variable, such as $NEUWARE_HOME/lib64, counts where that is set.
    folders: tuple[str, ...] = ()
    # Further folders, with libraries that it needs.
    needs_folders: tuple[str, ...] = ()
    # For one whose file name is another vendor's too.
    skips_loader_path: bool = False
    # Once it has got through a look, later looks call it in the caller's own process.
    is_kept_loaded: bool = False


class DriverFiles(Struct, frozen=True, kw_only=True):
    """The files of a driver whose libraries are named by its version, as in libcuda.so.580.95."""

    # Patterns of its libraries that have a version of their own.
    other_libraries: tuple[str, ...] = ()
    # By library: names that programs load it by, also where the host has no such link.
    library_aliases: dict[str, tuple[str, ...]] = {}
    # Inside a folder of libraries.
    plugin_folders: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # By the folder in which a container's programs look for them.
    configs: dict[str, tuple[str, ...]] = {}
    # Patterns of files that keep the host's path. They may name the `{version}`.
    host_files: tuple[str, ...] = ()
    # Where an image may have a newer driver, and words in the names of cards that refuse one.
    compat_folder: str = ""
    compat_excludes: tuple[str, ...] = ()


class Paravirtual(Struct, frozen=True, kw_only=True):
    """A guest such as WSL2, in which one node opens every card."""

    node: str
    library_folder: str
    mounts: tuple[str, ...] = ()


class Injection(Struct, frozen=True, kw_only=True):
    """What a container needs to use a vendor's devices. `{...}` is a field of the device."""

    cdi_kind: str
    # Read by the vendor's container runtime, which gives no device for `runtime_none`.
    runtime_variable: str | None = None
    runtime_none: str = "void"
    # What that variable calls a device.
    runtime_selector: str = "{id}"
    # That runtime's name in an engine, if we know what it calls our devices.
    runtime: str | None = None
    runtime_env: dict[str, str] = {}
    shared_nodes: tuple[str, ...]
    # By shared node: a host's node that a container gets in its place, where that exists.
    node_stand_ins: dict[str, str] = {}
    # A pattern gives all its matches.
    optional_nodes: tuple[str, ...] = ()
    # The starts of the driver's nodes that open no card, and that a container may ask for.
    auxiliary_nodes: tuple[str, ...] = ()
    # Besides the device's `device_nodes`.
    node: str | None = None
    optional_own_nodes: tuple[str, ...] = ()
    # A sysfs pattern whose matches name further nodes, in the folder of `node`.
    sibling_nodes: str | None = None
    # A sysfs pattern whose matches name a whole card's nodes in /dev/dri.
    render_nodes: str | None = None
    # Files with the minor number of a node that opens a partition, and that node.
    partition_capabilities: tuple[str, ...] = ()
    capability_node: str = ""
    # Nodes may not exist until a first program has used the driver. These make the shared ones,
    # a device's own, and the one of a partition's capability file, which is appended.
    node_makers: tuple[tuple[str, ...], ...] = ()
    own_node_maker: tuple[str, ...] = ()
    capability_maker: tuple[str, ...] = ()
    # The main ones that must match the kernel's driver, and so come from the host with all its
    # other files. The first is required.
    libraries: tuple[str, ...] = ()
    driver_files: DriverFiles | None = None
    paravirtual: Paravirtual | None = None
    # Files and folders of the driver, mounted where they exist. A pattern gives all its matches.
    mounts: tuple[str, ...] = ()
    # Patterns of libraries among those, which also go where every image's loader looks last.
    loadable: tuple[str, ...] = ()
    # By the host's folder of a device's `config_file`: where a container needs that file.
    config_folders: dict[str, str] = {}
    # Further mounts, by the device's `variant`.
    variant_mounts: dict[str, tuple[str, ...]] = {}


class Limiter(Struct, frozen=True):
    """A library of gpuyard's, and the loader's variable that names it."""

    library: str
    variable: str
    # For GLIBC_TUNABLES.
    tunable: str | None = None


class Profiles(Struct, frozen=True, kw_only=True):
    """How a vendor's plugin offers each kind of partition as a resource of its own."""

    resource_prefix: str
    pattern: str
    # How the name of a device of that profile ends.
    in_name: str
    # The profile of a card that could be partitioned and is not, and a pattern of such cards.
    uncut: str = ""
    uncut_architectures: str = ""


class Resources(Struct, frozen=True, kw_only=True):
    """What pods call a vendor's devices on Kubernetes, by its own plugin and by HAMi."""

    count: str
    # In MiB.
    memory: str
    memory_percent: str
    compute: str
    # Annotations. Each filter has an opposite, with "nouse" for "use".
    type_filter: str
    id_filter: str
    hami_allocated: str | None = None
    # What the kubelet is told, from the card's fields and the number of one of its slots.
    slot_id: str = "{id}-{slot}"
    # Those of the vendor's own components. Its plugin may count under other names too.
    other_counts: tuple[str, ...] = ()
    runtime_class: str | None = None
    model_label: str | None = None
    dra_driver: str | None = None
    partition_prefix: str | None = None
    profiles: Profiles | None = None
    # One of the equal parts into which its plugin divides a card.
    replica: str | None = None

    @classmethod
    def after(cls, count: str, **others: Any) -> "Resources":
        """Make resource names on the pattern of HAMi's for nvidia.com/gpu."""
        domain = count.partition("/")[0]
        usual: dict[str, Any] = {
            "memory": f"{count}mem",
            "memory_percent": f"{count}mem-percentage",
            "compute": f"{count}cores",
            "type_filter": f"{domain}/use-gputype",
            "id_filter": f"{domain}/use-gpuuuid",
        }
        return cls(count=count, **usual | others)

    def names(self) -> list[str]:
        return [self.count, self.memory, self.memory_percent, self.compute]


class Vendor(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    pci_vendor_id: int
    # Display controllers, co-processors and processing accelerators. The same vendors also make
    # bridges, switches and audio functions.
    pci_classes: tuple[str, ...] = ("0x03", "0x0b40", "0x12")
    # A module of this package with `detect(probe) -> Detection`, imported on first use.
    detector: str
    library: Library | None = None
    # For one without a library: its kernel module, and the folder without which it is absent.
    kernel_driver: tuple[str, str] | None = None
    # What a device's `runtime_version` is the version of.
    runtime_title: str = "runtime"
    # What a process that uses such a device has open.
    node_prefixes: tuple[str, ...]
    # The variable that selects devices for a process, by their host-wide names.
    selector_variable: str
    # With these, its runtime numbers devices by their PCI address, and a number can select one.
    pci_order_env: dict[str, str] = {}
    # Its runtime finds no device at all if that variable lists them in another order.
    selectors_must_ascend: bool = False
    # Other variables that its frameworks read, and that get the same value.
    selector_aliases: tuple[str, ...] = ()
    # Names a GPU instance by its id, where the other variables then count only that instance.
    instance_variable: str | None = None
    # Variables that filter again among the selected ones, which they number from 0.
    ordinal_variables: tuple[str, ...] = ()
    # Variables that its runtime prefers to that one, and that a workload must not inherit.
    overriding_variables: tuple[str, ...] = ()
    # Others by which its runtime filters too, and that must not hide its devices.
    also_obeys: tuple[str, ...] = ()
    # The most that its driver reports as used on a device where nothing runs.
    idle_memory_bytes: int = 0
    injection: Injection
    resources: Resources
    limiter: Limiter | None = None
    # Confines a process to some compute units of each device.
    mask_variable: str | None = None

    def has_runtime(self, name: str | None) -> bool:
        """Whether that is what engines or clusters call the vendor's container runtime."""
        return bool(name) and name in (self.injection.runtime, self.resources.runtime_class)

    def is_device_resource(self, name: str) -> bool:
        """Whether a plugin gives devices for it. Operators add suffixes, as in `gpu.shared`."""
        names = self.resources
        bases = filter(None, (names.count, *names.other_counts, self.injection.cdi_kind))
        starts = *(f"{base}." for base in bases), *filter(None, [names.partition_prefix])
        is_profile = names.profiles and re.fullmatch(
            re.escape(names.profiles.resource_prefix) + names.profiles.pattern, name
        )
        return name in names.names() or f"{name}.".startswith(starts) or bool(is_profile)
