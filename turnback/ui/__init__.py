"""`turnback ui`: a terminal timeline of turns, with their files, diffs and restores. Built on Textual.

`app` polls `status`, and fetches the log again when the journal position changes. The selected turn determines the file
list, and the selected file determines the diff. Requests block, so each runs on a thread (`connection`) from a Textual
worker. A restore key opens `plan_screen`, which shows a dry run and applies it only after confirmation.
"""
