// The official TypeScript client over MCP: a [tool, request] on each line in, a result on each out.
const [sdk, agent_uri, auth_token, adcpVersion] = process.argv.slice(2);
const { fetch } = globalThis;
globalThis.fetch = (target, ...rest) => {
  const url = new URL(target.url ?? target);
  if (url.hostname !== "127.0.0.1") throw new Error(`${url} is not on loopback`);
  return fetch(target, ...rest).catch((error) => Promise.reject(error.cause ?? error));
};
const agent = { id: "seller", name: "seller", protocol: "mcp", agent_uri, auth_token };
const client = new (require(sdk).SingleAgentClient)(agent, adcpVersion ? { adcpVersion } : {});
console.log = console.error;

(async () => {
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const { success, data, error } = await client.executeTask(...JSON.parse(line));
    process.stdout.write(JSON.stringify({ success, data, error }) + "\n");
  }
  process.exit();
})();
