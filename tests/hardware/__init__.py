"""Checks devshim on the accelerator that is present. docs/support.md says how to run it."""
