// The parts of an npm project's build that have to read package.json or the lock file. npm.sh runs this program in
// the project's directory, with the name of one of the `commands` at the end of this file, and that command's arguments.
"use strict";

const { execFileSync } = require("child_process");
const crypto = require("crypto");
const fs = require("fs");
const { createRequire } = require("module");
const path = require("path");

const DEPENDENCY_FIELDS = ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies"];

const readJson = (file) => JSON.parse(fs.readFileSync(file, "utf8").replace(/^\uFEFF/, ""));
const remove = (file) => fs.rmSync(file, { recursive: true, force: true });
const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const lockFile = fs.existsSync("npm-shrinkwrap.json") ? "npm-shrinkwrap.json" : "package-lock.json";
const lock = readJson(lockFile);
const manifestOf = (directory) => readJson(path.join(directory, "package.json"));
// The directories of the project and of its workspaces. The lock file calls the project's own directory "".
const ownDirectories = Object.keys(lock.packages).filter(
  (location) => !location.split("/").includes("node_modules") && fs.existsSync(path.join(location, "package.json")),
);

// Prints the range of Node.js versions that the project asks for, if this version is outside it.
function unmetEngine(npmProgram) {
  const semver = createRequire(fs.realpathSync(npmProgram))("semver");
  const range = manifestOf("").engines?.node;
  if (range && !semver.satisfies(process.version, range)) console.log(range);
}

// Turns each Git dependency into an archive in `directory`, and rewrites the manifests to use that archive. Left to
// itself, npm would run the repository's scripts while it has the network, even with --ignore-scripts.
function replaceGitDependencies(directory) {
  const archives = new Map();
  for (const [location, entry] of Object.entries(lock.packages)) {
    if (entry.link || !entry.resolved?.startsWith("git")) continue;
    const archive = archiveCommit(entry.resolved, path.join(directory, String(archives.size)));
    archives.set(location, `file:${archive}`);
    entry.resolved = `file:${archive}`;
    delete entry.integrity;
  }
  if (archives.size === 0) return;

  // An override applies at any depth, so its archive is found by the package's name alone.
  const rewriteOverrides = (overrides) => {
    for (const [key, value] of Object.entries(overrides)) {
      const suffix = `node_modules/${key.replace(/(?<=.)@.*/, "")}`;
      if (typeof value === "object") rewriteOverrides(value);
      else overrides[key] = [...archives].find(([location]) => location.endsWith(suffix))?.[1] ?? value;
    }
  };
  const rewrite = (location, manifest) => {
    for (const field of DEPENDENCY_FIELDS) {
      for (const name of Object.keys(manifest[field] ?? {})) {
        manifest[field][name] = archives.get(findInstalled(location, name)) ?? manifest[field][name];
      }
    }
    rewriteOverrides(manifest.overrides ?? {});
    return manifest;
  };
  for (const [location, entry] of Object.entries(lock.packages)) rewrite(location, entry);
  for (const location of ownDirectories) {
    fs.writeFileSync(path.join(location, "package.json"), JSON.stringify(rewrite(location, manifestOf(location))));
  }
  delete lock.dependencies;
  fs.writeFileSync(lockFile, JSON.stringify({ ...lock, lockfileVersion: 3 }));
}

// Returns the location in the lock file at which the package at `location` finds its dependency `name`.
function findInstalled(location, name) {
  for (let directory = path.normalize(location); ; directory = path.dirname(directory)) {
    const candidate = path.join(directory, "node_modules", name);
    if (candidate in lock.packages || directory === ".") return candidate;
  }
}

// Clones the repository of a URL that ends in "#COMMIT", and returns the path of an archive of that commit.
function archiveCommit(resolved, clone) {
  const [url, commit] = resolved.replace(/^git\+/, "").split("#");
  if (!/^[0-9a-f]{40}$/.test(commit)) throw new Error(`the lock file names no commit for ${url}`);
  const git = (...words) => execFileSync("git", words, { stdio: ["ignore", "pipe", "inherit"] });
  try {
    // npm records the big hosting sites with SSH, but tries HTTPS first.
    git("clone", "--bare", "--quiet", "--", url.replace(/^ssh:\/\/git@(github.com|gitlab.com|bitbucket.org)/, "https://$1"), clone);
  } catch {
    git("clone", "--bare", "--quiet", "--", url, clone);
  }
  git("-C", clone, "archive", "--prefix=package/", `--output=${clone}.tgz`, commit);
  if (JSON.parse(git("-C", clone, "show", `${commit}:package.json`)).scripts?.prepare) {
    console.error(`warning: the script "prepare" of ${url} is not run, because the lock file does not pin its tools`);
  }
  return `${clone}.tgz`;
}

// Removes the packages that are needed only for development, and the links to their programs.
function prune() {
  for (const [location, entry] of Object.entries(lock.packages)) {
    if (entry.dev && !ownDirectories.includes(location)) remove(location);
  }
  for (const directory of ownDirectories) {
    const programs = path.join(directory, "node_modules/.bin");
    for (const name of fs.existsSync(programs) ? fs.readdirSync(programs) : []) {
      if (!fs.existsSync(path.join(programs, name))) remove(path.join(programs, name));
    }
  }
}

// Gives the project the dependencies in `source`. Prints bash commands that set `_scripts` to the names of the project's
// scripts, set `npmCopyModules` if the dependencies are copies instead of links, and run the project's install scripts.
function useModules(source, mustCopy) {
  const steps = ownDirectories.flatMap((directory) =>
    installStepsOf(directory).map((step) => `(cd ${shellQuote(directory || ".")}; _run ${step})`),
  );
  // Such a script often changes node_modules.
  const copies = mustCopy !== "" || steps.length > 0;
  replaceModules(source, copies);
  const scripts = Object.keys(manifestOf("").scripts ?? {}).join(" ");
  console.log([`_scripts=${shellQuote(scripts)}`, `npmCopyModules=${copies ? 1 : ""}`, ...steps].join("\n"));
}

// Returns the commands that `npm ci` would run to install the project's own package in `directory`.
function installStepsOf(directory) {
  const scripts = manifestOf(directory).scripts ?? {};
  // npm runs "preinstall" and "postinstall" together with this script.
  if ("install" in scripts) return ["npm run install"];
  const runIfPresent = (name) => (name in scripts ? [`npm run ${name}`] : []);
  const compile = fs.existsSync(path.join(directory, "binding.gyp")) ? ["npm exec --call 'node-gyp rebuild'"] : [];
  return [...runIfPresent("preinstall"), ...compile, ...runIfPresent("postinstall")];
}

function replaceModules(source, copies) {
  for (const directory of ownDirectories) {
    const [from, to] = [source, "."].map((top) => path.join(top, directory, "node_modules"));
    remove(to);
    if (!fs.existsSync(from)) continue;
    if (copies) {
      execFileSync("cp", ["-R", from, to]);
      execFileSync("chmod", ["-R", "u+w", to]);
    } else {
      linkEntries(from, to);
    }
  }
  for (const directory of ownDirectories.filter((location) => location !== "")) {
    for (const [name, file] of programsOf(directory)) {
      const link = path.join("node_modules/.bin", name);
      fs.mkdirSync(path.dirname(link), { recursive: true });
      remove(link);
      fs.symlinkSync(path.join("../..", file), link);
    }
  }
}

// Creates the directory `to` with a link to each package in `from`. A link in `from` is relative, and is copied as it
// is, so that a link to a workspace leads to that workspace's sources.
function linkEntries(from, to) {
  fs.mkdirSync(to);
  for (const entry of fs.readdirSync(from, { withFileTypes: true })) {
    const [original, link] = [from, to].map((directory) => path.join(directory, entry.name));
    if (entry.isDirectory() && (entry.name === ".bin" || entry.name.startsWith("@"))) linkEntries(original, link);
    else fs.symlinkSync(entry.isSymbolicLink() ? fs.readlinkSync(original) : original, link);
  }
}

const shortName = (manifest) => (manifest.name ?? "app").split("/").pop();

// Returns the name and the path of each program in the field `bin` of the package in `directory`.
function programsOf(directory) {
  const manifest = manifestOf(directory);
  const programs = typeof manifest.bin === "string" ? { [shortName(manifest)]: manifest.bin } : (manifest.bin ?? {});
  return Object.entries(programs).map(([name, file]) => [path.basename(name), path.join(directory, file)]);
}

// Completes the package in `prefix`, in whose copy of the project this runs. Unless they are "", `modules` has the
// dependencies for run time, and `hook` is the file that measures coverage.
function install(prefix, modules, hook) {
  if (modules !== "") replaceModules(modules, false);
  const writeProgram = (name, command) => {
    const preload = hook === "" ? "" : `export NODE_OPTIONS="--require ${hook} $NODE_OPTIONS"\n`;
    fs.mkdirSync(path.join(prefix, "bin"), { recursive: true });
    fs.writeFileSync(path.join(prefix, "bin", name), `#!/bin/sh\n${preload}${command} "$@"\n`, { mode: 0o755 });
  };
  for (const directory of ownDirectories) {
    const manifest = manifestOf(directory);
    for (const [name, file] of programsOf(directory)) {
      const interpreter = /^#!(?!.*node)/.test(fs.readFileSync(file, "latin1")) ? "" : "node ";
      fs.chmodSync(file, 0o755);
      writeProgram(name, `exec ${interpreter}${shellQuote(path.resolve(file))}`);
    }
    const start = manifest.scripts?.start;
    if (start) {
      const programs = [directory, ""].map((top) => path.resolve(top, "node_modules/.bin")).join(":");
      const setUp = `cd ${shellQuote(path.resolve(directory))}\nexport PATH=${shellQuote(programs)}:"$PATH"\n`;
      // A simple command replaces the shell, so that it gets the signals that the test sends.
      writeProgram(`${shortName(manifest)}-start`, setUp + (/^\w+=|[;&|]/.test(start) ? start : `exec ${start}`));
    }
  }
  const link = path.join(prefix, "lib/node_modules", manifestOf("").name ?? "app");
  fs.mkdirSync(path.dirname(link), { recursive: true });
  fs.symlinkSync(process.cwd(), link);
}

// Prepares `--coverage` for the copy `installed` of the sources in `sources`. Writes `listFile`, from which
// coverage-hook.js learns the name that each file has in tracefiles, and `notesFile`, which lists those names.
function listMeasured(installed, sources, listFile, notesFile) {
  const names = {};
  const visit = (directory) => {
    for (const entry of fs.readdirSync(directory, { withFileTypes: true })) {
      const file = path.join(directory, entry.name);
      if (entry.isDirectory() && entry.name !== "node_modules") visit(file);
      if (!entry.isFile() || !/\.[cm]?[jt]sx?$/.test(entry.name)) continue;
      // ../../variants/pack-notes.sh explains this form of name.
      const hash = crypto.createHash("sha1").update(process.env.name).update(fs.readFileSync(file)).digest("hex");
      names[file] = `/${hash}/..${path.join(sources, path.relative(installed, file))}`;
    }
  };
  visit(installed);
  fs.writeFileSync(listFile, JSON.stringify(names));
  fs.writeFileSync(notesFile, Object.values(names).map((name) => `SF:${name}\nend_of_record\n`).join(""));
}

const commands = {
  install,
  prune,
  "list-measured": listMeasured,
  "replace-git-dependencies": replaceGitDependencies,
  "unmet-engine": unmetEngine,
  "use-modules": useModules,
};
commands[process.argv[2]](...process.argv.slice(3));
