"""`mgpu doctor`: what this installation can use. Its work is imported only when it runs."""

import click


@click.command()
@click.option(
    "--gpus", type=click.IntRange(1, 256), metavar="N", help="Test transfers and training on N GPUs."
)
@click.option("--cpus", type=click.IntRange(1, 256), metavar="N", help="The same, on N CPU ranks.")
@click.option(
    "--transport",
    type=click.Choice(["auto", "mpi", "nccl", "horovod"]),
    default="auto",
    help="The one to test. By default nccl on GPUs, else mpi.",
)
@click.option("--install-horovod", is_flag=True, help="Build Horovod from source for this TensorFlow.")
def doctor(gpus: int | None, cpus: int | None, transport: str, install_horovod: bool) -> None:
    """Show what mgpu can use here, and how to fix what it cannot."""
    from mgpu.cli.console import messages, results, say
    from mgpu.doctor import checkup, horovod_build

    if gpus and cpus:
        raise click.UsageError("--gpus and --cpus exclude each other. Give one of them.")
    if transport != "auto" and not (gpus or cpus):
        raise click.UsageError("--transport needs --gpus N or --cpus N.")
    if install_horovod:
        horovod_build.install(say)
    for topic, state, fix in checkup.findings():
        results.print(f"{topic:14} {state}", soft_wrap=True)
        if fix:
            results.print(f"{'':14} {fix}", style="yellow", soft_wrap=True)
    if count := gpus or cpus:
        from mgpu.cli.launch import choose_transport
        from mgpu.doctor.proof import prove, take_devices

        found = take_devices(count, bool(gpus))
        prove(found, choose_transport(transport, bool(gpus), count), results, messages)
