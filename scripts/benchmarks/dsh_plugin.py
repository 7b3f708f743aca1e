"""The time that the dsh plugin adds to a tool call: the real plugin and daemon, with a stub of dsh."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.timing import run_command
from turnback.harnesses.dsh.installer import read_plugin_files

_CALL_COUNT = 200


def measure_call_overhead(workspace: Path) -> float:
    """Return the median seconds over calls that each change one file. `workspace` must be mounted."""
    with tempfile.TemporaryDirectory() as plugin_directory:
        for name, data in read_plugin_files().items():
            Path(plugin_directory, name).write_bytes(data)
        script = Path(__file__).with_suffix(".mjs")
        output = run_command("timeout", "300", "node", script, plugin_directory, workspace, str(_CALL_COUNT))
    seconds: list[float] = json.loads(output)
    return statistics.median(seconds)
