"""The `benchd` command. Subcommands import slow libraries only when they need them."""

import io
import logging
import sys

import click

from benchd import __version__
from benchd.cli.bench import bench
from benchd.cli.check import check
from benchd.cli.compare import compare
from benchd.cli.control import baseline, pause, reload, resume
from benchd.cli.daemon import demo, run
from benchd.cli.exit_status import INTERRUPTED, USAGE
from benchd.cli.replay import replay
from benchd.cli.report import report
from benchd.cli.schema import schema
from benchd.cli.simulate import simulate
from benchd.cli.sweep import sweep
from benchd.config.url import without_credentials
from benchd.core.errors import UserError


@click.group(
    commands=[
        run,
        check,
        bench,
        sweep,
        compare,
        report,
        replay,
        baseline,
        pause,
        resume,
        reload,
        schema,
        demo,
        simulate,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="benchd")
def benchd() -> None:
    """A canary and benchmark for LLM inference servers: vLLM, llama.cpp and Triton."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a server's words may not suit the locale
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z"
    )
    logging.getLogger("benchd").setLevel(logging.INFO)
    try:
        sys.exit(benchd(prog_name="benchd", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        click.echo(f"Error: {without_credentials(error.format_message())}", err=True)
    except UserError as error:
        click.echo(f"Error: {without_credentials(str(error))}", err=True)
    except click.Abort:
        sys.exit(INTERRUPTED)
    sys.exit(USAGE)
