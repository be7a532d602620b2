// The official TypeScript client over MCP: a [tool, request] on each line in, a result on each out.
const [sdk, agent_uri, auth_token] = process.argv.slice(2);
const agent = { id: "seller", name: "seller", protocol: "mcp", agent_uri, auth_token };
const client = new (require(sdk).SingleAgentClient)(agent, { adcpVersion: "3.1" });
console.log = console.error;

(async () => {
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const { success, data, error } = await client.executeTask(...JSON.parse(line));
    process.stdout.write(JSON.stringify({ success, data, error }) + "\n");
  }
  process.exit();
})();
