"""LightRAG, set up as its documentation shows, answering questions on one document."""

import tempfile
import uuid

from lightrag import LightRAG, QueryParam
from lightrag.llm.openai import gpt_4o_mini_complete, openai_embed


async def make_app():
    with tempfile.TemporaryDirectory() as folder:
        rag = LightRAG(
            working_dir=folder,
            workspace=uuid.uuid4().hex,  # Instances with one workspace share their stores.
            embedding_func=openai_embed,
            llm_model_func=gpt_4o_mini_complete,
            cosine_better_than_threshold=-1,  # Simulated embeddings resemble nothing.
        )
        await rag.initialize_storages()
        await rag.ainsert("A refund reaches the customer's account within five working days.")

        async def ask(prompt):
            return await rag.aquery(prompt, param=QueryParam(mode="mix"))

        yield ask
        await rag.finalize_storages()
