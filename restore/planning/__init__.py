"""From a command to a plan. Nothing in this package writes to the workspace or the store.

`commands` selects a `scope`, and `planner` runs the passes. A pass is a function that takes the `RestoreTargets` and
refines them in place. To add a rule, write a pass, give its conflicts a class in `reasons`, and list it in `planner`.
"""
