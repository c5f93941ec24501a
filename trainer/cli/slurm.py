import click


@click.group()
def slurm() -> None:
    """To come."""
