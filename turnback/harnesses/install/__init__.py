"""Add turnback to a harness's settings, and remove it again.

`targets` describes a harness's installation as an `InstallPlan`: a list of edits, each of which maps a file's text to
new text and back. `installer` computes the new text of every file before it writes the first, so that a file that
cannot be parsed or written aborts the whole operation. It also saves a receipt of what existed before, which lets
uninstallation restore each file byte for byte. `diagnosis` applies the same edits in memory to detect an incomplete or
outdated installation.
"""
