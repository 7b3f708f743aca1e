"""The command line. docs/commands.md is its manual.

`main` builds one parser from the modules in `commands`, calls the selected handler with a `CommandContext`, and maps
exceptions to exit statuses. A handler sends requests through `context.client` and prints the replies.

Every invocation imports all command modules, so whatever only some commands need is a `lazy import`. A command on a
mounted workspace must not load trio, msgspec, rich, lmdb or pyfuse3.
"""
