// Asks once through the official client, configured by the environment alone.
// Usage: node client.js '{"api": "chat", "stream": false, "options": {}}'
import OpenAI from "openai";

const { api, stream, options } = JSON.parse(process.argv[2]);
const client = new OpenAI(options);
const seen = { text: "", error: null, status: null };

try {
  if (api === "responses") {
    seen.text = (await client.responses.create({ model: "gpt-4o", input: "Hi" })).output_text;
  } else {
    const messages = [{ role: "user", content: "Hi" }];
    const reply = await client.chat.completions.create({ model: "gpt-4o", messages, stream });
    if (stream) {
      for await (const chunk of reply) seen.text += chunk.choices[0]?.delta.content ?? "";
    } else {
      seen.text = reply.choices[0].message.content;
    }
  }
} catch (error) {
  seen.error = error.constructor.name;
  seen.status = error.status ?? null;
}
console.log(JSON.stringify(seen));
