// The official TypeScript AdCP SDK: production mode, a reused agent, validation on both ways.
import cluster from "node:cluster";
import * as adcp from "@adcp/sdk/server/legacy/v5";
import { mediaBuyHandlers } from "./handlers.mjs";

const setup = JSON.parse(process.env.BENCH_SETUP);
const inMemory = !setup.store_url;

async function backend() {
  if (inMemory) return adcp.memoryBackend();
  if (setup.store === "redis") {
    const { createClient } = await import("redis");
    const client = await createClient({ url: setup.store_url.split("?")[0] }).connect();
    return adcp.redisBackend(client, { keyPrefix: `typescript:${setup.port}:` });
  }
  const { default: pg } = await import("pg");
  const pool = new pg.Pool({ connectionString: setup.store_url, max: 16 });
  await pool.query(adcp.getIdempotencyMigration());
  return adcp.pgBackend(pool);
}

const idempotency = adcp.createIdempotencyStore({ backend: await backend() });

const createAgent = () =>
  adcp.createAdcpServer({
    name: "bench",
    version: "1.0.0",
    validation: { requests: "strict", responses: "strict" },
    stateStore: new adcp.InMemoryStateStore(),
    idempotency,
    resolveSessionKey: (ctx) => ctx.authInfo?.clientId ?? "buyer",
    mediaBuy: mediaBuyHandlers,
  });

async function authenticator() {
  if (setup.auth === "jwt") {
    const { issuer, audience } = setup;
    const verify = adcp.verifyBearer({ jwksUri: `${issuer}/keys`, issuer, audience });
    return adcp.tagAuthenticatorNeedsRawBody(verify); // for the same reason as preTransport
  }
  if (setup.auth === "signed") {
    const signing = await import("@adcp/sdk/signing/server");
    return adcp.verifySignatureAsAuthenticator({
      capability: { supported: true, covers_content_digest: "required", required_for: [] },
      jwks: new signing.StaticJwksResolver([setup.public_key]),
      replayStore: new signing.InMemoryReplayStore({ maxEntriesPerKeyid: 1e7 }),
      resolveOperation: adcp.mcpToolNameResolver,
    });
  }
  return adcp.verifyApiKey({ keys: { [setup.token]: { principal: "buyer" } } });
}

async function serveMcp() {
  // A reused agent takes one call at a time, so its docs advise a pool where calls wait.
  const pool = Array.from({ length: inMemory ? 1 : 16 }, createAgent);
  let turn = 0;
  const server = adcp.serve(() => pool[turn++ % pool.length], {
    port: setup.port,
    reuseAgent: true,
    authenticate: await authenticator(),
    // Makes it read the body at once. Otherwise a waiting client that hangs up, as wrk does at
    // the end of a run, leaves the reused agent waiting for that body for good.
    preTransport: async () => false,
    readinessCheck: () => new Promise(() => {}), // or it would listen on every address
  });
  server.listen(setup.port, "127.0.0.1", 2048);
}

async function serveA2a() {
  const { default: express } = await import("express");
  const url = `http://127.0.0.1:${setup.port}/a2a`;
  const app = express().set("etag", false).use(express.json());
  adcp
    .createA2AAdapter({
      server: createAgent(),
      agentCard: { name: "bench", description: "bench", url, version: "1.0.0" },
      authenticate: async ({ headers }) =>
        headers.authorization === `Bearer ${setup.token}`
          ? { token: setup.token, clientId: "buyer", scopes: [] }
          : null,
    })
    .mount(app);
  app.listen(setup.port, "127.0.0.1");
}

if (setup.workers > 1 && cluster.isPrimary) {
  for (let n = 0; n < setup.workers; n++) cluster.fork();
} else {
  await (setup.mode === "a2a" ? serveA2a() : serveMcp());
}
