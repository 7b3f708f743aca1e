"""Undo for coding agents: the daemon, its clients and the harness integrations. `turnback.api` is the public API.

This module imports nothing, because the hook imports it twice per tool call.
"""
