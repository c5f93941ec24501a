import click


@click.group()
def k8s() -> None:
    """To come."""
