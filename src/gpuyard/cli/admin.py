"""`cdi`, `setup` and `completion`."""

import click

from gpuyard.cli.common import Options, print_json
from gpuyard.model.errors import GpuyardError, InvalidInput
from gpuyard.model.text import printable


@click.group()
def cdi() -> None:
    """Container Device Interface specs, for Docker, Podman and containerd."""


@cdi.command()
@click.option("-o", "--output", metavar="FOLDER", help="Default: /var/run/cdi.")
@click.option("--dry-run", is_flag=True, help="Print the specs as JSON; write nothing.")
@click.pass_obj
def generate(options: Options, output: str | None, dry_run: bool) -> None:
    """Write a spec for each vendor's devices, and print its path."""
    from gpuyard.access import cdi
    from gpuyard.access.host_files import HostFiles
    from gpuyard.access.loader_cache import hook_path
    from gpuyard.hardware.detection import read_host
    from gpuyard.hardware.vendors import vendors_of

    settings = options.settings()
    inventory = read_host(settings, links=False, slow_readings=False)
    host = HostFiles(inventory, settings.sysroot, vendors_of(settings.vendors))
    folder = output or host.root + cdi.FOLDERS[-1]
    helper = hook_path([folder, f"{host.root}/usr/local/libexec"])
    if not (specs := cdi.generate(inventory, host, helper)):
        remedy = "`gpuyard devices` says what was found."
        if inventory.simulated:
            remedy = "A simulated host has only the nodes under GPUYARD_SYSROOT."
        raise GpuyardError("no GPU here has a device node", remedy)
    if dry_run:
        print_json(specs)
        return
    for spec in specs:
        click.echo(printable(cdi.write(spec, folder)))


@click.command()
@click.option("--group", metavar="GROUP", help="The Unix group whose members share the GPUs.")
@click.option("--all-users", is_flag=True, help="Everyone who can log in shares them.")
@click.option(
    "--boot", is_flag=True, help="Have systemd resume each member's queue and servers at boot."
)
@click.pass_obj
def setup(options: Options, group: str | None, all_users: bool, boot: bool) -> None:
    """Give a team one ledger and one queue. Run once, as root."""
    from gpuyard.ledger.team import set_up

    if all_users == (group is not None):
        raise InvalidInput(
            "say who shares this server", "Give either --group GROUP or --all-users."
        )
    path = set_up(options.settings().home, group)
    members = "All users" if all_users else f"Members of {group}"
    click.echo(printable(f"{members} now share the ledger in {path}."))
    if boot:
        from gpuyard.node import boot_units

        unit = boot_units.install(path, options.settings().sysroot)
        click.echo(printable(f"At each boot, {unit} will resume their jobs."))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
      eval "$(gpuyard completion bash)"    # in ~/.bashrc; zsh likewise
      gpuyard completion fish | source     # in ~/.config/fish/config.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "gpuyard", "_GPUYARD_COMPLETE").source())
