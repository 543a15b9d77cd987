"""The units in contrib/, and systemd's programs."""

import subprocess
from pathlib import Path

from tests.conftest import require
from tests.support.servers import find_program

UNITS = Path(__file__).parents[2] / "contrib/systemd"
SERVICE = (UNITS / "mirrord.service").read_text()


def systemd(*command):
    require(find_program(command[0]), command[0])
    return subprocess.run(command, capture_output=True, text=True, check=False)
