"""Put one question to several models, and have another write the answer from theirs."""

from stopline.workflows import Member, fusion, workflow


@workflow
async def panel(question: str, members: list[str], judge: str) -> str:
    """`members` and `judge` are models or roles."""
    return await fusion(question, members=[Member(model, model) for model in members], judge=judge)
