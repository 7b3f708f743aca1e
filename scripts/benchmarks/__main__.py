"""Print one Markdown table of turnback's figures beside their baselines."""

import argparse
import compileall
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import turnback
from benchmarks import blame, boundaries, commands, growth, reads, restores, session, tools, writes
from benchmarks.environment import Environment
from benchmarks.table import COLUMNS, RELEASED, Row, format_header, format_line
from benchmarks.timing import BenchmarkError
from turnback.store.errors import TurnbackError

type Group = Callable[[Environment], Iterator[Row]]

GROUPS: frozendict[str, Group] = frozendict(
    warm=reads.measure_warm_reads,
    first=reads.measure_first_read,
    writes=writes.measure_bulk_writes,
    tools=tools.measure_tools,
    sequential=tools.measure_large_files,
    session=session.measure_session,
    boundary=boundaries.measure_boundaries,
    dsh=boundaries.measure_dsh_plugin,
    restores=restores.measure_large_restores,
    files=restores.measure_file_count_scaling,
    sizes=growth.measure_file_size_scaling,
    history=growth.measure_history_scaling,
    blame=blame.measure_blame,
    hook=commands.measure_hook,
    commands=commands.measure_commands,
)
TREE_NAMES = ["medium", "large"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="groups of rows:\n" + "\n".join(f"  {name:12}{group.__doc__}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", choices=GROUPS, metavar="GROUP", help="what to measure (default: all)")
    parser.add_argument("--tree", choices=TREE_NAMES, help="only Python's standard library (medium) or Linux (large)")
    parser.add_argument("-k", dest="row_pattern", default="", metavar="TEXT", help="only the rows that contain TEXT")
    parser.add_argument("--skip", action="append", default=[], choices=COLUMNS, help="omit a column; repeatable")
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="take the median of N rounds (default: 1 to 41, by row)"
    )
    cache = Path(__file__).parents[2] / ".cache/bench"
    parser.add_argument("--work", type=Path, default=cache, help="where trees are stored; needs 8 GB (.cache/bench)")
    parser.add_argument("--smoke", action="store_true", help="one round of tiny sizes, to check that everything runs")
    parser.add_argument(
        "--compare", type=Path, metavar="VENV", help="add the column `released`: the turnback in this virtualenv"
    )
    return parser.parse_args()


def isolate_settings(work_directory: Path) -> None:
    """Keep the user's own stores and settings out of the run."""
    home = work_directory / "home"
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.toml").write_text("max_turns = 20_000\n")  # for the `history` rows
    os.environ.pop("TURNBACK_SESSION", None)
    os.environ.pop("RIPGREP_CONFIG_PATH", None)
    os.environ.update(TURNBACK_HOME=str(home), GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")


def compile_sources() -> None:
    """An installed package has bytecode. A checkout has none if PYTHONDONTWRITEBYTECODE is set."""
    root = Path(turnback.__path__[0])
    for directory in root, *(path for path in root.iterdir() if path.is_symlink()):
        compileall.compile_dir(directory, quiet=2)


def main() -> int:
    arguments = parse_arguments()
    environment = Environment(
        work_directory=arguments.work.resolve(),
        tree_names=[arguments.tree] if arguments.tree else TREE_NAMES,
        is_smoke_test=arguments.smoke,
        released_venv=arguments.compare and arguments.compare.absolute(),
        skipped_columns=frozenset([*arguments.skip, *([] if arguments.compare else [RELEASED])]),
        row_pattern=arguments.row_pattern,
        round_count=arguments.rounds,
    )
    isolate_settings(environment.work_directory)
    compile_sources()

    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}.", end=" ")
    print("Smoke test: the figures are meaningless.\n" if arguments.smoke else "Lower is better.\n")
    columns = [column for column in COLUMNS if column not in environment.skipped_columns]
    print(format_header(columns), flush=True)
    failure_count = 0
    for name in arguments.groups or GROUPS:
        start = time.monotonic()
        try:
            for row in GROUPS[name](environment):
                if environment.is_selected(row.work):
                    print(row.format_markdown(columns), flush=True)
        except (BenchmarkError, TurnbackError, OSError) as error:
            failure_count += 1
            print(format_line(name, "failed"), flush=True)
            print(f"{name}: {error}", file=sys.stderr)
        print(f"({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
