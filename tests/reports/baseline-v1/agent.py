import openai

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def ask(prompt):
    client, messages = openai.OpenAI(timeout=30), [{"role": "user", "content": prompt}]
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content.strip()
        messages.append(message.model_dump(exclude_none=True))
        messages += (
            {"role": "tool", "tool_call_id": call.id, "content": "?"} for call in message.tool_calls
        )
