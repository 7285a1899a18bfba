import subprocess
from pathlib import Path

import pytest

RULES = Path(__file__).parents[2] / "deploy" / "rules"


@pytest.mark.parametrize("tests", sorted(RULES.glob("*.test.yaml")), ids=lambda path: path.name)
def test_rules(tests):
    done = subprocess.run(["promtool", "test", "rules", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
