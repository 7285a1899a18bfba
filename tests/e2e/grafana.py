"""What a dashboard would show, from a real Prometheus and Grafana's own packages."""

import asyncio
import json
import os
import re

from tests.e2e import parts

NODE_ENVIRONMENT = {"PATH": f"{os.environ['PATH']}:{parts.RIG}/node/bin"}
_SCRIPT = parts.SERVE.with_name("show_panels.cjs")


def filled(expr, **chosen):
    """The query with values for its variables. By default every job and daemon is chosen."""
    values = {"job": ".+", "instance": ".+", "target": "simulator", "__rate_interval": "10s"}
    return re.sub(r"\$(\w+)", lambda found: (values | chosen)[found[1]], expr)


async def shown(board, query, **chosen):
    """By each panel's title: the rows of a table, or the name, text and colour of each value.

    A graph gives its latest values. A heat map has no values to read, and is left out.
    """
    panels = [panel for panel in board["panels"] if panel["type"] != "heatmap"]
    answered = [
        {
            "panel": panel,
            "results": [await query(filled(each["expr"], **chosen)) for each in panel["targets"]],
        }
        for panel in panels
    ]
    modules = {"NODE_PATH": str(parts.RIG / "grafana_data" / "node_modules")}
    node = await asyncio.create_subprocess_exec(
        "node",
        _SCRIPT,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | NODE_ENVIRONMENT | modules,
    )
    output, _ = await node.communicate(json.dumps(answered).encode())
    assert node.returncode == 0
    return dict(zip((panel["title"] for panel in panels), json.loads(output), strict=True))
