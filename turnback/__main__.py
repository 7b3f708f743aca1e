"""The `turnback` entry point. Every import is deferred, because the hook runs on each tool call."""

import os
import sys
lazy import gc

lazy from turnback import hook, locations
lazy from turnback.cli.main import run_command_line

_GC_THRESHOLD = 200_000  # imports allocate many objects, and free few


def main() -> int:
    """Run the command in `sys.argv` and return its exit status."""
    if sys.platform != "linux":
        print("turnback needs Linux: it records through FUSE. Run it in WSL 2 or a Linux VM.", file=sys.stderr)
        return 1
    arguments = sys.argv[1:]
    # `python -m` and PYTHONPATH can put the workspace on sys.path, where its files would shadow modules.
    may_import_from_workspace = __name__ == "__main__" or os.environ.get("PYTHONPATH")
    if may_import_from_workspace and not locations.is_interpreter_isolated():
        os.execv(sys.executable, [*locations.get_interpreter_command(), "-m", "turnback", *arguments])

    # The usual spellings of `hook` skip the argument parser.
    match arguments:
        case ["hook", harness] if not harness.startswith("-"):
            return hook.main(harness, None)
        case ["-C", directory, "hook", harness] if not harness.startswith("-"):
            return hook.main(harness, directory)
    gc.set_threshold(_GC_THRESHOLD)
    exit_status = run_command_line(arguments)
    gc.freeze()  # spares the interpreter's finalization a collection of every module
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
