"""One module per command or family of commands.

Each has `register_commands`, which adds its subparsers, and a `run_*_command` handler for each of them. A handler takes
the `CommandContext` and the parsed options, and returns an `ExitStatus`.
"""
