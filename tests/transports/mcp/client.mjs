// Talks to the agent with the official TypeScript client, and prints what it saw.
import {
  Client,
  SSEClientTransport,
  StreamableHTTPClientTransport,
} from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { transport, era, url, token, command, search, booking } = JSON.parse(process.argv[2]);
const requestInit = { headers: { Authorization: `Bearer ${token}` } };
const transports = {
  streamable: () => new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { requestInit }),
  sse: () => new SSEClientTransport(new URL(`${url}/sse`), { requestInit }),
  stdio: () => new StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env }),
};

const client = new Client({ name: "tests", version: "1" }, { versionNegotiation: { mode: era } });
await client.connect(transports[transport]());
const progress = [];
const onprogress = (report) => progress.push(report.progress);
const { tools } = await client.listTools();
const found = await client.callTool({ name: "get_products", arguments: search }, { onprogress });
const bought = await client.callTool({ name: "create_media_buy", arguments: booking });
console.log(
  JSON.stringify({
    version: client.getNegotiatedProtocolVersion(),
    tools: tools.map((tool) => tool.name),
    progress,
    found: found.structuredContent,
    bought: bought.structuredContent,
  }),
);
await client.close();
