"""A script that has LightRAG ingest one document, and then answer a question."""

import asyncio
import sys

from lightrag import LightRAG, QueryParam
from lightrag.llm.openai import gpt_4o_mini_complete, openai_embed


async def main(question):
    rag = LightRAG(
        working_dir="store", embedding_func=openai_embed, llm_model_func=gpt_4o_mini_complete
    )
    await rag.initialize_storages()
    await rag.ainsert("A refund reaches the customer's account within five working days.")
    print(await rag.aquery(question, param=QueryParam(mode="mix")))
    await rag.finalize_storages()


asyncio.run(main(sys.argv[1]))
