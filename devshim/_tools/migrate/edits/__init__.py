"""The edits. Each is a function that takes a `Program`, and tells an `Editor` what to change."""
