"""A search service: embed passages, retrieve the nearest to a query, and rerank those.

haizen serve embedder=hf:sentence-transformers/all-MiniLM-L6-v2 \
    reranker=hf:cross-encoder/ms-marco-MiniLM-L6-v2
pip install openai cohere
python examples/search.py passages.txt "Who won the match?"

The file has one passage on each line. With no query on the command line, each line of standard input is one.
"""

import argparse
import os
import sys
from pathlib import Path

import cohere
import numpy as np
import openai

PASSAGES_A_REQUEST = 64


class Search:
    def __init__(self, passages: list[str], url: str, key: str) -> None:
        self._openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
        self._cohere = cohere.ClientV2(base_url=url, api_key=key)
        self._passages = passages
        starts = range(0, len(passages), PASSAGES_A_REQUEST)
        self._vectors = np.vstack([self._embed(passages[i : i + PASSAGES_A_REQUEST]) for i in starts])

    def _embed(self, texts: list[str]) -> np.ndarray:
        reply = self._openai.embeddings.create(model="embedder", input=texts)
        vectors = np.array([each.embedding for each in reply.data])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def find(self, query: str, count: int = 3, candidates: int = 10) -> list[tuple[float, str]]:
        """Vectors find the candidates cheaply. The reranker then reads each one together with the query."""
        nearest = np.argsort(self._vectors @ -self._embed([query])[0])[:candidates]
        documents = [self._passages[i] for i in nearest]
        reply = self._cohere.rerank(model="reranker", query=query, documents=documents, top_n=count)
        return [(each.relevance_score, documents[each.index]) for each in reply.results]


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a file of passages.")
    parser.add_argument("file", type=Path)
    parser.add_argument("queries", nargs="*")
    parser.add_argument("--server", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()
    passages = [line for line in arguments.file.read_text("utf-8-sig").splitlines() if line.strip()]
    if not passages:
        sys.exit(f"{arguments.file} holds no passage")
    # Both clients insist on a key, though the server asks for none until one is created.
    search = Search(passages, arguments.server.rstrip("/"), os.environ.get("HAIZEN_API_KEY") or "none")
    for query in arguments.queries or filter(None, map(str.strip, sys.stdin)):
        print(query)
        for score, passage in search.find(query):
            print(f"  {score:.3f}  {passage[:100]}", flush=True)


if __name__ == "__main__":
    main()
