"""The edits that are certain. Each rule takes a program and a rewriter, and leaves what it is unsure of alone."""
