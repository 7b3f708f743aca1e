"""Read-only views of the journal and the workspace.

`timeline` answers questions about sessions, turns and steps. `path_history` groups the journal's records by path,
using the rename-proof identity that `path_tree` defines, and yields `versions`, which `reader` reads and compares.
"""
