#!/usr/bin/env node
// Gives each task a git worktree and a confined Codex, retries one that fails, and merges the results.
//
// Run it at the root of a repository, with `@openai/codex-sdk` installed:
//
//     stockade shim codex -o ../confined-codex --receipt-dir ../receipts
//     codex_fan_out.mjs "Fix the typos in README.md" "Add a test for parse()"

import { execFileSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { Codex } from "@openai/codex-sdk";

const codex = new Codex({ codexPathOverride: "../confined-codex" }); // With `new Codex()`, the script runs unconfined.

const git = (cwd, ...args) => execFileSync("git", args, { cwd });

async function work(task, tree) {
  const thread = codex.startThread({ workingDirectory: tree, sandboxMode: "danger-full-access" });
  await thread.run(task).catch(() => thread.run(task));
}

const tasks = process.argv.slice(2);
const trees = tasks.map(() => mkdtempSync(join(tmpdir(), "task-")));
for (const tree of trees) {
  git(".", "worktree", "add", "--quiet", "-b", basename(tree), tree);
}
await Promise.all(tasks.map((task, index) => work(task, trees[index])));
for (const [index, tree] of trees.entries()) {
  git(tree, "add", "--all");
  git(tree, "commit", "--allow-empty", "--message", tasks[index]);
  git(".", "merge", "--no-edit", basename(tree));
  git(".", "worktree", "remove", tree);
}
