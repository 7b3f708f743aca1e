"""Replies as text, shared by the command line, the terminal UI, the MCP server and the dsh plugin.

`path_list` and `patch` turn a reply into rows and classified lines, and leave colour and layout to each front end.
`chat` is the front end for a harness's chat. Nothing here performs I/O or imports a third-party library.
"""
