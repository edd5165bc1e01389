"""Review files of a git repository side by side, and publish one report."""

import subprocess
from typing import Literal

from pydantic import BaseModel

import stopline
from stopline.workflows import prompt, publish


class Review(BaseModel):
    purpose: str
    verdict: Literal["fine", "needs work"]


reviewer = stopline.Agent("reviewer", instructions="You review code. Be brief.", output=Review)


@stopline.tool(risk="read_only")
def git(repo: str, *words: str) -> str:
    return subprocess.run(["git", "-C", repo, *words], capture_output=True, text=True, check=True).stdout


@stopline.workflow
async def review(repo: str, paths: list[str]) -> str:
    stopline.phase("list")
    commit = (await stopline.step(git, repo, "rev-parse", "HEAD")).strip()
    files = (await stopline.step(git, repo, "ls-files", "-z", "--", *paths)).split("\0")[:-1]

    async def one(file: str) -> Review:
        source = await stopline.step(git, repo, "show", f"{commit}:./{file}", label=f"read {file}")
        return (await reviewer.run(prompt("review.md", FILE=file, SOURCE=source), label=file)).output

    stopline.phase("review")
    reviews = await stopline.parallel({file: one(file) for file in files}, title="files")

    stopline.phase("report")
    report = "\n".join(f"- {file}: {found.verdict}. {found.purpose}" for file, found in reviews.items())
    publish("review.md", report, primary=True)
    return report
