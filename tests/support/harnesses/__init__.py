"""Drivers for real harnesses, and the scripted models that they talk to."""
