// Measures the coverage of an npm package with V8's own counters. In a package that was built for `--coverage`, Node.js
// loads this file before any other. machine/agent/src/guest/instrumentation/interpreters.rs collects what it writes.
//
// The counts are written as an lcov tracefile, at exit and whenever something connects to this process's socket. As
// in c8, each line of a loaded file counts, and has the count of the innermost range of V8 that covers the whole line.
"use strict";

const fs = require("fs");
const { Session } = require("inspector");
const { SourceMap } = require("module");
const net = require("net");
const path = require("path");
const { fileURLToPath } = require("url");

const DIRECTORY = "/dev/shm/.store";
// The name in tracefiles of each of the package's files, by its path. npm.js writes this list.
const names = require("./files.json");
const processName = `node-${process.pid}-${Math.random().toString(36).slice(2)}`;
let writeCount = 0;

// Returns the lines of a file, each with its offsets in the file, and with whether a comment tells c8 to ignore it.
function readLines(file) {
  let offset = 0;
  let linesToIgnore = 0;
  return fs.readFileSync(file, "utf8").trimEnd().split(/(?<=\n)/).map((raw) => {
    const text = raw.replace(/\r?\n$/, "");
    const line = { text, start: offset, end: offset + text.length, isIgnored: linesToIgnore-- > 0 };
    offset += raw.length;
    const comment = /\/\* (?:[cv]8|node:coverage) (?:ignore )?(next|start|stop|disable|enable)(?: (\d+))?/.exec(text);
    if (comment) {
      line.isIgnored = true;
      const isAlone = /^\W*$/.test(text.slice(0, comment.index));
      const next = isAlone ? Number(comment[2] ?? 1) : 0;
      linesToIgnore = { next, start: Infinity, disable: Infinity }[comment[1]] ?? 0;
    }
    return line;
  });
}

// Returns the source map of a generated file, and the directory that its paths start from. Returns null if it has none.
function readSourceMap(file, lines) {
  const url = /^\/\/# sourceMappingURL=(\S+)/.exec(lines.at(-1).text)?.[1];
  if (url === undefined) return null;
  const isInline = url.startsWith("data:");
  const mapFile = isInline ? file : path.resolve(path.dirname(file), url);
  if (!fs.existsSync(mapFile)) return null;
  const payload = JSON.parse(isInline ? Buffer.from(url.split(",").pop(), "base64") : fs.readFileSync(mapFile));
  return { map: new SourceMap(payload), directory: path.resolve(path.dirname(mapFile), payload.sourceRoot ?? "") };
}

// Returns the index of the last line that starts at or before `offset`.
function lineAt(lines, offset) {
  let [low, high] = [0, lines.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (lines[middle].start <= offset) low = middle;
    else high = middle;
  }
  return low;
}

// The counts of one source file since they were last written.
class FileCounts {
  constructor(file) {
    this.lines = readLines(file);
    this.counts = this.lines.map(() => 0);
    this.functions = [];
  }

  addRange(start, end, count, functionName) {
    const first = lineAt(this.lines, start);
    if (functionName) this.functions.push({ line: first + 1, name: functionName, count });
    for (let index = first; index < this.lines.length && this.lines[index].end <= end; index++) {
      if (this.lines[index].start >= start) this.counts[index] = count;
    }
  }

  toRecord(name) {
    // Functions of one file may share a name, which lcov does not allow.
    const functions = this.functions.map(({ line, name, count }) => {
      const hits = this.lines[line - 1].isIgnored ? 1 : count;
      return `FN:${line},${name}:${line}\nFNDA:${hits},${name}:${line}\n`;
    });
    const lines = this.counts.map((count, index) => `DA:${index + 1},${this.lines[index].isIgnored ? 1 : count}\n`);
    return `SF:${name}\n${functions.join("")}${lines.join("")}end_of_record\n`;
  }
}

// Returns the tracefile records for one script that V8 has run. A script with a source map counts for its sources.
function recordsOf(file, functions) {
  const generated = new FileCounts(file);
  const sourceMap = readSourceMap(file, generated.lines);
  const countsByFile = new Map(sourceMap === null ? [[file, generated]] : []);

  // Returns the entry of the source map for an offset in the generated file. Indentation belongs to the text after it.
  const entryAt = (offset) => {
    const index = lineAt(generated.lines, offset);
    const { text, start } = generated.lines[index];
    return sourceMap.map.findEntry(index, Math.max(offset - start, text.search(/\S|$/)));
  };

  // Returns the source file and the source line of an entry, or nothing if they are not the package's own.
  const locate = (entry) => {
    const source = path.resolve(sourceMap.directory, entry.originalSource ?? "");
    if (!(source in names)) return {};
    if (!countsByFile.has(source)) countsByFile.set(source, new FileCounts(source));
    const line = countsByFile.get(source).lines[entry.originalLine];
    return line === undefined ? {} : { source, line };
  };

  // An entry says only where a piece of the source starts. The piece ends where the next entry starts, if that is
  // on the same source line, and otherwise at the end of the line.
  const endColumnAt = (offset, line) => {
    const entry = entryAt(offset);
    for (let later = offset + 1; later < generated.lines.at(-1).end; later++) {
      const next = entryAt(later);
      if (next.originalSource !== entry.originalSource || next.originalLine !== entry.originalLine) break;
      if (next.originalColumn > entry.originalColumn) return next.originalColumn;
    }
    return line.text.length;
  };

  // V8 lists an outer function or block before those inside it.
  for (const { functionName, ranges } of functions) {
    for (const [index, { startOffset, endOffset, count }] of ranges.entries()) {
      const name = index === 0 ? functionName.replace(/[\r\n]/g, " ") : "";
      if (sourceMap === null) {
        generated.addRange(startOffset, endOffset, count, name);
      } else if (startOffset === 0 && name === "" && index === 0) {
        for (const line of generated.lines) locate(entryAt(line.start));
        for (const counts of countsByFile.values()) counts.addRange(0, Infinity, count, "");
      } else {
        const startEntry = entryAt(startOffset);
        const [start, end] = [locate(startEntry), locate(entryAt(endOffset - 1))];
        if (start.source && start.source === end.source) {
          const from = start.line.start + startEntry.originalColumn;
          const to = end.line.start + endColumnAt(endOffset - 1, end.line);
          countsByFile.get(start.source).addRange(from, to, count, name);
        }
      }
    }
  }
  return [...countsByFile].map(([source, counts]) => counts.toRecord(names[source]));
}

// Writes the counts since the previous call. Taking them from V8 also resets them.
function writeCounts(session) {
  session.post("Profiler.takePreciseCoverage", (error, { result } = { result: [] }) => {
    const records = result.flatMap(({ url, functions }) => {
      const file = url.startsWith("file:") ? fileURLToPath(url) : url;
      return file in names ? recordsOf(file, functions) : [];
    });
    if (records.length === 0) return;
    // The agent skips a file whose name starts with "tmp.", so it never reads half of one.
    const name = `${processName}-${writeCount++}`;
    fs.writeFileSync(`${DIRECTORY}/exits/tmp.${name}`, records.join(""));
    fs.renameSync(`${DIRECTORY}/exits/tmp.${name}`, `${DIRECTORY}/exits/${name}`);
  });
}

if (fs.existsSync(`${DIRECTORY}/exits`)) {
  const session = new Session();
  session.connect();
  session.post("Profiler.enable");
  session.post("Profiler.startPreciseCoverage", { callCount: true, detailed: true });
  // The program's own listeners for this event may still run its code, so the counts are written after them.
  const emit = process.emit;
  process.emit = function (event, ...rest) {
    try {
      return emit.call(this, event, ...rest);
    } finally {
      if (event === "exit") writeCounts(session);
    }
  };
  if (fs.existsSync(`${DIRECTORY}/interpreters`)) {
    const server = net.createServer((connection) => {
      writeCounts(session);
      connection.destroy();
    });
    // `exclusive` keeps the module `cluster` from opening the socket in another process.
    server.on("error", () => {}).listen({ path: `${DIRECTORY}/interpreters/${processName}`, exclusive: true }).unref();
  }
}
