"""Tasks with Node, its package managers and Playwright."""

from __future__ import annotations

import json
import os

from .home import NPMRC
from .registries import TOKEN, URLS
from .task import Task

TOOLS = os.environ["COMPAT_TOOLS"]


def manifest(**fields: object) -> str:
    return json.dumps({"name": "app", "version": "1.0.0", "private": True, **fields})


APP = {
    "package.json": manifest(dependencies={"greet": "1.0.0"}, scripts={"test": "node main.js"}),
    "main.js": "console.log(require('greet'), process.env.NODE_ENV)",
}
MONOREPO = {
    "package.json": manifest(workspaces=["packages/*"]),
    "pnpm-workspace.yaml": "packages: ['packages/*']\n",
    "tsconfig.json": '{"compilerOptions": {"strict": true, "types": [], "lib": ["es5"]}}',
    "packages/a/package.json": manifest(name="a", dependencies={"greet": "1.0.0"}),
    "packages/a/tsconfig.json": '{"extends": "../../tsconfig.json"}',
    "packages/a/main.ts": "export const one: number = 1",
}
LOGGED_IN = {".npmrc": f"{NPMRC}{URLS['npm'].removeprefix('http:')}/:_authToken={TOKEN}\n"}
SHOUT = "node -p 'require(\"shout\")'"
# Yarn 4 has the same name as Yarn 1, and its directory comes first for the tasks that use it.
BERRY = {"PATH": f"{TOOLS}/berry/node_modules/.bin:/usr/local/bin:/usr/bin:/bin"}
PAGE = """
const { chromium } = require('playwright-core')
const server = require('http').createServer((_, response) => response.end('<h1>hello</h1>'))
server.listen(0, '127.0.0.1', async () => {
  const browser = await chromium.launch({ executablePath: '/usr/bin/chromium' })
  const page = await browser.newPage()
  await page.goto(`http://127.0.0.1:${server.address().port}`)
  console.log(await page.textContent('body'), (await page.screenshot()).length > 0)
  await browser.close()
  server.close()
})
"""

TASKS = [
    Task("npm: install and test", "npm install >&2; npm test", APP, after="npm ci >&2; npm test"),
    Task("npm: add a package", f"npm i shout >&2; {SHOUT}", APP, before="npm install", after="npm ls"),
    Task("npm: clean install", "npm ci >&2; node main.js", APP, before="npm install"),
    Task("npm: remove a package", "npm rm greet >&2; npm ls", APP, before="npm install"),
    Task("npm: npx a package", "npx --yes shout"),
    Task("npm: look a version up", "npm view greet version"),
    Task("npm: pack", "npm pack --silent", APP),
    Task("npm: NODE_ENV", "npm install >&2; npm test", APP, env={"NODE_ENV": "production"}),
    Task("npm: an install script", "npm i hooked >&2; ls", APP),
    Task("npm: ignore-scripts", "npm i hooked >&2; ls", APP, home={".npmrc": NPMRC + "ignore-scripts=true\n"}),
    Task("npm: a public package, logged in", "npm install >&2; node main.js", APP, home=LOGGED_IN),
    Task("npm: a private package", "npm i @private/greet >&2; npx greet", APP, home=LOGGED_IN),
    Task("npm: workspaces", "npm install >&2; npm i shout -w a >&2; npx shout", MONOREPO, after="npm ls"),
    Task("npm: add in a subdirectory", "npm i shout >&2; npx shout", MONOREPO, "npm install", start="packages/a"),
    Task(
        "npm: a prepare script sets hooksPath",
        "npm install >&2",
        {"package.json": manifest(scripts={"prepare": "git config core.hooksPath .husky"})},
        before="npm install",
    ),
    Task("pnpm: install and test", "pnpm install >&2; pnpm test", APP, after=f"pnpm add shout >&2; {SHOUT}"),
    Task("pnpm: add a package", f"pnpm add shout >&2; {SHOUT}", APP, "pnpm install", "pnpm remove shout >&2"),
    Task("pnpm: test before installing", "pnpm test >&2 || true", APP, after="pnpm add shout >&2"),
    Task("pnpm: frozen lockfile", "pnpm i --frozen-lockfile >&2; node main.js", APP, "pnpm install --lockfile-only"),
    Task("pnpm: dlx", "pnpm --silent dlx shout"),
    Task("pnpm: workspaces", "pnpm i >&2; cd packages/a; pnpm add shout >&2", MONOREPO, after="pnpm add -w shout >&2"),
    Task("yarn 1: install and test", "yarn >&2; yarn -s test", APP, after=f"yarn add shout >&2; {SHOUT}"),
    Task("yarn 1: add a package", f"yarn add shout >&2; {SHOUT}", APP, "yarn", "yarn check >&2"),
    Task("yarn 1: logged in", "yarn >&2; yarn -s test", APP, "yarn", home=LOGGED_IN),
    Task("yarn 4: install and test", "yarn >&2; yarn test", APP, after="yarn test", env=BERRY),
    Task("yarn 4: test what the user installed", "yarn test", APP, before="yarn", env=BERRY),
    Task(
        "yarn 4: add to node_modules",
        f"yarn add shout >&2; {SHOUT}",
        {**APP, ".yarnrc.yml": "nodeLinker: node-modules\n"},
        before="yarn",
        after="yarn test",
        env=BERRY,
    ),
    Task("bun: install and run", "bun install >&2; bun main.js", APP, after=f"bun add shout >&2; {SHOUT}"),
    Task("bun: test", "bun test", {"a.test.js": "test('adds', () => expect(1 + 1).toBe(2))"}),
    Task("bun: bunx", "bunx shout"),
    Task("node: the test runner", "node --test >&2", {"a.test.js": "require('node:test')('passes', () => {})"}),
    Task("node: tsc", "tsc -p packages/a; cat packages/a/main.js", MONOREPO),
    Task("node: tsc in a subdirectory", "tsc; cat main.js", MONOREPO, start="packages/a"),
    Task(
        "playwright: a screenshot", "node page.js", {"page.js": PAGE}, env={"NODE_PATH": f"{TOOLS}/node/node_modules"}
    ),
]
