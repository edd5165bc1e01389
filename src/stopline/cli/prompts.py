"""Asking the person at the terminal."""

import sys
import termios
from collections.abc import Sequence

from stopline.cli.report import describe
from stopline.errors.render import printable
from stopline.runs.waits import Answer, Wait

_CHOICES = "  [y] allow once  [a] allow for this run  [n] deny and stop  [c] deny and continue  [l] later"


def ask_in_place(waits: Sequence[Wait], reviewer: str | None) -> list[Answer]:
    """The answers given now. Other waits, and whatever the person puts off, stay pending."""
    answers: list[Answer] = []
    allowed: set[tuple[object, ...]] = set()
    try:
        for wait in waits:
            if wait.kind == "approval" and (wait.run_id, wait.tool, wait.risk) in allowed:
                answers.append(wait.approve(reviewer=reviewer))
            elif wait.kind in ("approval", "question"):
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # keys typed ahead must not approve what nobody has seen
                print("\n" + printable(describe(wait)), file=sys.stderr)
                answer = _approval(wait, reviewer) if wait.kind == "approval" else _question(wait, reviewer)
                if answer is None:
                    break
                answers.append(answer)
                if answer.for_run:
                    allowed.add((wait.run_id, wait.tool, wait.risk))
                if answer.verdict == "deny" and not answer.go_on:
                    break
    except EOFError:
        print(file=sys.stderr)
    return answers


def _approval(wait: Wait, reviewer: str | None) -> Answer | None:
    print(_CHOICES, file=sys.stderr)
    while True:
        match _read("Approve? [y/a/n/c/l] ").lower():
            case "y" | "yes":
                return wait.approve(reviewer=reviewer)
            case "a" | "always":
                return wait.approve(reviewer=reviewer, for_run=True)
            case "n" | "no":
                return wait.deny(reviewer=reviewer)
            case "c" | "continue":
                return wait.deny(reviewer=reviewer, go_on=True)
            case "l" | "later":
                return None
            case _:
                continue


def _question(wait: Wait, reviewer: str | None) -> Answer | None:
    while text := _read("Answer (empty for later): "):
        if wait.choices is None or text in wait.choices:
            return wait.answer(text, reviewer=reviewer)
    return None


def _read(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.strip()
