"""Recognises code that only some ranks run. A call that needs all ranks must not be put there."""

import ast
import re

from .program import Program

_MENTION_OF_A_RANK = re.compile(r"(\b|_)rank\b|is_main|master|main_process|ordinal|gpu(_id)? == 0", re.IGNORECASE)


def mentions_rank(node: ast.expr) -> bool:
    return bool(_MENTION_OF_A_RANK.search(ast.unparse(node)))


def is_under_rank_test(program: Program, node: ast.AST) -> bool:
    return any(map(mentions_rank, program.tests_around(node)))


def has_rank_test(program: Program) -> bool:
    """In a file that has one, any function may be called on one rank alone."""
    return any(mentions_rank(branch.test) for branch in program.all(ast.If))
