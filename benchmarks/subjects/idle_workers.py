"""A cached question to a model, beside workers that look for a job every second and find none.

Each simulated second wakes them all, so every long wait for a recovery costs real time.
"""

import asyncio
from contextlib import suppress

import openai

WORKERS = 16


async def wait_for_jobs(jobs):
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(jobs.get(), timeout=1)


async def make_app():
    client, answers, jobs = openai.AsyncOpenAI(timeout=30), {}, asyncio.Queue()

    async def ask(prompt):
        if prompt not in answers:
            messages = [{"role": "user", "content": prompt}]
            with suppress(Exception):
                completion = await client.chat.completions.create(model="gpt-4o", messages=messages)
                answers[prompt] = completion.choices[0].message.content
        return answers.get(prompt)

    workers = [asyncio.create_task(wait_for_jobs(jobs)) for _ in range(WORKERS)]
    yield ask
    for worker in workers:
        worker.cancel()
