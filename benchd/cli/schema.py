"""`benchd schema`."""

import json

import click

from benchd.config.json_schema import json_schema
from benchd.config.plan import Plan
from benchd.config.root import Config


@click.command(short_help="Print a JSON Schema of the configuration, for editors.")
@click.option("--plan", is_flag=True, help="Print the schema of a plan file instead.")
def schema(plan: bool) -> None:
    """Print a JSON Schema of the configuration file.

    With it, an editor completes the keys, explains them and marks mistakes.
    """
    root, title = (Plan, "benchd plan") if plan else (Config, "benchd configuration")
    click.echo(json.dumps(json_schema(root, title), indent=2))
