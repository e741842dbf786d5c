// Checks that the page trains on WebGPU in headless Chromium: node check_browser.mjs [EXECUTABLE]
// Chromium's software adapter stands in for a GPU.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposable, readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { extname, join } from "node:path";

const CONTENT_TYPES = { ".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };
const MIN_ACCURACY_PERCENT = 95;
const TIMEOUT_MS = 300_000;
/** It is appended to the page, and posts each status line to the server. */
const REPORTER = `<script>
  const line = document.querySelector("#status");
  new MutationObserver(() => fetch("status", { method: "POST", body: line.textContent })).observe(line, { childList: true });
</script>`;

/** @param {string} status */
function parseAccuracy(status) {
  return Number(status.match(/([\d.]+)%/)?.[1]);
}

const { promise: finalStatus, resolve, reject } = Promise.withResolvers();
await using server = createServer(async (request, response) => {
  const { pathname } = new URL(request.url, "http://localhost");
  if (request.method === "POST") {
    const status = (await Array.fromAsync(request)).join("");
    console.log(status);
    if (/^(Error|Epoch 10 )/.test(status) || parseAccuracy(status) >= MIN_ACCURACY_PERCENT) resolve(status);
    return response.end();
  }
  const content = await readFile(join(import.meta.dirname, pathname)).catch(() => null);
  response.writeHead(content ? 200 : 404, { "content-type": CONTENT_TYPES[extname(pathname)] ?? "text/plain" });
  response.end(pathname.endsWith(".html") ? content + REPORTER : content);
}).listen(0, "127.0.0.1");
await once(server, "listening");

await using profile = await mkdtempDisposable(join(tmpdir(), "chromium-"));
const flags = [
  "--headless",
  "--enable-unsafe-webgpu",
  "--use-webgpu-adapter=swiftshader",
  "--no-first-run",
  "--disable-quic",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  `--user-data-dir=${profile.path}`,
  ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
];
const browser = spawn(process.argv[2] ?? "chromium", [...flags, `http://127.0.0.1:${server.address().port}/index.html`], { stdio: "ignore" });
const exit = once(browser, "exit").then(() => reject(new Error("the browser has exited")), reject);
setTimeout(() => reject(new Error(`no result after ${TIMEOUT_MS} ms`)), TIMEOUT_MS).unref();
try {
  const status = await finalStatus;
  assert.match(status, /on WebGPU/);
  assert.ok(parseAccuracy(status) >= MIN_ACCURACY_PERCENT, status);
} finally {
  browser.kill();
  await exit;
}
