// Usage: node run.js node|chromium MODULE_FILE...
// Runs each ES module, in the working directory or on a page that serves it, and prints what they log as JSON.
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { once } from "node:events";

const [client, ...moduleFiles] = process.argv.slice(2);
const LIBRARY = "@huggingface/transformers";

async function runInNode(sources) {
  const { env } = await import(LIBRARY);
  Object.assign(env, { allowRemoteModels: false, localModelPath: process.cwd() });
  const lines = [];
  console.log = (line) => lines.push(line);
  for (const source of sources) {
    const resolved = source.replace(LIBRARY, import.meta.resolve(LIBRARY));
    await import(`data:text/javascript,${encodeURIComponent(resolved)}`);
  }
  return lines;
}

async function serveFile(request, response) {
  const { pathname } = new URL(request.url, "http://localhost");
  if (pathname === "/") {
    const imports = { [LIBRARY]: `/node_modules/${LIBRARY}/dist/transformers.js` };
    response.setHeader("Content-Type", "text/html");
    return response.end(`<script type="importmap">${JSON.stringify({ imports })}</script>`);
  }
  const path = join(pathname.startsWith("/node_modules/") ? import.meta.dirname : process.cwd(), pathname);
  if (!existsSync(path)) return response.writeHead(404).end();
  const types = { ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm" };
  response.setHeader("Content-Type", types[extname(path)] ?? "application/octet-stream");
  response.end(await readFile(path));
}

async function runInChromium(sources) {
  const { chromium } = await import("playwright-core");
  await using server = createServer(serveFile).listen(0, "127.0.0.1");
  await once(server, "listening");
  await using browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${server.address().port}/`);
  return await page.evaluate(
    async ([sources, library]) => {
      // The models and the WebAssembly runtime come from this server, in place of the Hub and a CDN.
      const { env } = await import(library);
      Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "/" });
      const { wasmPaths } = env.backends.onnx.wasm;
      for (const [name, url] of Object.entries(wasmPaths)) {
        wasmPaths[name] = `${location.origin}/node_modules/onnxruntime-web/dist/${url.split("/").at(-1)}`;
      }
      const lines = [];
      console.log = (line) => lines.push(line);
      for (const source of sources) {
        await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
      }
      return lines;
    },
    [sources, LIBRARY],
  );
}

const sources = await Promise.all(moduleFiles.map((path) => readFile(path, "utf8")));
const lines = await { node: runInNode, chromium: runInChromium }[client](sources);
process.stdout.write(JSON.stringify(lines));
