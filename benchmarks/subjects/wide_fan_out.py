"""One call that asks about each page of a long document, all at once."""

import asyncio

import openai

PAGES = 1000
SPECS = ()


def make_app():
    client = openai.AsyncOpenAI(timeout=30, max_retries=0)

    async def ask_about(page, prompt):
        messages = [{"role": "user", "content": f"Page {page}: {prompt}"}]
        return await client.chat.completions.create(model="gpt-4o", messages=messages)

    async def ask(prompt):
        questions = [ask_about(page, prompt) for page in range(PAGES)]
        return await asyncio.gather(*questions, return_exceptions=True)

    return ask
