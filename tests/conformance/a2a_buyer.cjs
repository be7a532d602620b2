// A buyer on the official TypeScript SDK. Reads one command a line, and answers each on a line.
const [sdk, agent_uri, auth_token, settings] = process.argv.slice(2);
const { SingleAgentClient } = require(sdk);
const lines = require("node:readline").createInterface({ input: process.stdin });

const agent = { id: "seller", name: "seller", protocol: "a2a", agent_uri, auth_token };
const { keys = [], ...config } = JSON.parse(settings);
const jwks = { resolve: async (kid) => keys.find((key) => key.kid === kid) ?? null };
const client = new SingleAgentClient(agent, { ...config, webhookVerification: { jwks } });
console.log = console.error;

(async () => {
  for await (const line of lines) {
    const [method, ...args] = JSON.parse(line);
    const { debug_logs, conversation, ...result } = await client[method](...args);
    process.stdout.write(JSON.stringify(result) + "\n");
  }
  process.exit();
})();
