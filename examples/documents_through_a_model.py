"""Summarise each text file of a folder page by page, and publish the summaries that a person approves.

python examples/stand_ins.py &
fanflow --database runs.db run examples/documents_through_a_model.py:digest '{"inbox": "in", "outbox": "out"}'

Form feeds divide a file into pages. For each file, the stand-in prints a request with the run to answer:

fanflow --database runs.db signal RUN approval true
"""

import shutil
from datetime import timedelta
from functools import cache
from pathlib import Path

import httpx
from pydantic import BaseModel

from fanflow import Future, Limit, Outcome, RetryAfter, context, step, wait_for, workflow


class Folders(BaseModel):
    inbox: Path
    outbox: Path
    api: str = "http://127.0.0.1:8099"


class Document(BaseModel):
    name: str
    folders: Folders

    @property
    def scratch(self) -> Path:
        return self.folders.outbox / f"{self.name}.pages"


class Verdict(BaseModel):
    document: Document
    summary: str
    approved: bool


model = Limit("model", concurrency=50)


@cache
def client(api: str) -> httpx.AsyncClient:
    """A worker process has one event loop, so its async steps can share a client."""
    return httpx.AsyncClient(base_url=api, trust_env=False)


@step
def find_documents(folders: Folders) -> list[Document]:
    return [Document(name=file.name, folders=folders) for file in sorted(folders.inbox.glob("*.txt"))]


@step(retry_on=OSError)
def split(document: Document) -> list[Path]:
    document.scratch.mkdir(parents=True, exist_ok=True)
    texts = (document.folders.inbox / document.name).read_text(encoding="utf-8").split("\f")
    pages = [document.scratch / f"{number}.txt" for number in range(len(texts))]
    for page, text in zip(pages, texts, strict=True):
        page.write_text(text, encoding="utf-8")
    return pages


@step(limit=model, timeout=60)
async def summarise(page: Path, api: str) -> str:
    response = await client(api).post("/summarise", json={"text": page.read_text(encoding="utf-8")})
    if response.status_code == 429:
        raise RetryAfter(float(response.headers["Retry-After"]))
    return str(response.raise_for_status().json())


@step
def merge(summaries: list[str]) -> str:
    return " ".join(summaries)


@step
async def ask_for_approval(document: Document, summary: str) -> None:
    request = {"run": context().run_id, "approve": document.name, "summary": summary}
    (await client(document.folders.api).post("/mail", json=request)).raise_for_status()


@step
def weigh(document: Document, summary: str, approved: bool) -> Verdict:
    return Verdict(document=document, summary=summary, approved=approved)


@step
def publish(verdict: Verdict) -> str:
    (verdict.document.folders.outbox / verdict.document.name).write_text(verdict.summary, encoding="utf-8")
    return "published"


@step
async def reject(document: Document) -> str:
    (await client(document.folders.api).post("/mail", json={"rejected": document.name})).raise_for_status()
    return "rejected"


@step
def clean_up(document: Document) -> None:
    if document.scratch.exists():
        shutil.rmtree(document.scratch)


@workflow
def decide(verdict: Verdict) -> Future[str]:
    """A child is built from the real value, so it can branch on the answer."""
    return publish.do(verdict) if verdict.approved else reject.do(verdict.document)


@workflow
def review(document: Document) -> Future[str]:
    clean_up.at_end(document)
    summary = merge.do(summarise.for_each(split.do(document), document.folders.api))
    asked = ask_for_approval.do(document, summary)
    approved = wait_for("approval", bool, max_wait=timedelta(days=2), default=False, after=asked)
    return decide.do(weigh.do(document, summary, approved))


@workflow
def digest(folders: Folders) -> Future[list[Outcome[str]]]:
    return review.try_each(find_documents.do(folders), max_parallel=100)
