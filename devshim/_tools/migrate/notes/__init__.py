"""Finds the lines that need thought. Each rule reads the edited program, so a note goes away once it is followed."""
