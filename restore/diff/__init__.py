"""Differences between versions.

`changes` computes the net change of each path over a set of steps, and `patch` formats one such change for
`git apply`. `merge` reverts one change to a text file and preserves later ones. `blame` attributes each line to a
step. All three use the line diff in `lines`.
"""
