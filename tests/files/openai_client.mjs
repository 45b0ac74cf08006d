// Calls a server with OpenAI's Node client, and prints what the client returned.
import OpenAI from "openai";

const [baseURL, apiKey, ...input] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey });
const embed = (more) => client.embeddings.create({ model: "vectors", input, ...more });
const refusal = (error) => ({ kind: error.constructor.name, code: error.code, message: error.message });

const names = [];
for await (const model of client.models.list()) names.push(model.id);
console.log(
  JSON.stringify({
    names,
    plain: await embed(),
    floats: await embed({ encoding_format: "float" }),
    short: await embed({ dimensions: 4 }),
    missing: await client.models.retrieve("absent").catch(refusal),
    ids: await embed({ input: [1, 2] }).catch(refusal),
  }),
);
