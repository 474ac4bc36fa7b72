//! Tests `pkgs.buildNpmPackage`, and the coverage of JavaScript.

use serde_json::json;

use super::{assert_only_built, commit_repository, project_with, run_program, store};
use crate::support::Run;

const EXTENSION: &str = "#include <node_api.h>
NAPI_MODULE_INIT() { napi_value value; napi_create_int32(env, 42, &value); return value; }";
/// Answers each request with a word from the function that its path names.
const SERVER: &str = r#"const words = {
  "/early": function early() {
    return "early";
  },
  "/late": function late() {
    return "late";
  },
};
require("http").createServer((request, response) => {
  if (request.url === "/quit") {
    process.exit();
  }
  response.end(words[request.url]());
}).listen(8080);
require("./compiled.js");
"#;

/// Like TypeScript's compiler, the compiler of this source has moved `else` to a line of its own.
const SOURCE: &str = "if (process.argv[9]) {\n1;\n} else {\n2;\n}\n";
const COMPILED: &str =
    "if (process.argv[9]) {\n1;\n}\nelse {\n2;\n}\n//# sourceMappingURL=compiled.map";
const SOURCE_MAP: &str = r#"{ "version": 3, "sources": ["source.ts"], "mappings": "AAAA,qBAAqB;AACrB;AACA;AAAE;AACF;AACA" }"#;

#[test]
#[ignore = "installing npm takes minutes; run it with scripts/test --all"]
fn a_workspace_builds_from_a_private_registry_and_git_and_an_edit_installs_nothing() {
    let (project, registry) =
        project_with(r#"pkgs.buildNpmPackage { name = "web"; src = ./app; }"#);
    let url = &registry.url;
    // With the network, this script would leave a trace in the registry.
    let probe = format!(
        r#"NODE_TLS_REJECT_UNAUTHORIZED=0 node -e "fetch('{url}/probe').then(() => process.exit(1), () => 0)""#
    );
    project
        .write("../native/package.json", json!({ "name": "native", "version": "1.0.0", "main": "build/Release/a.node" }).to_string())
        .write("../native/binding.gyp", "{ 'targets': [{ 'target_name': 'a', 'sources': ['a.c'] }] }")
        .write("../native/a.c", EXTENSION)
        .write("../tool/package.json", json!({ "name": "tool", "version": "1.0.0", "bin": "tool.js" }).to_string())
        .write("../tool/tool.js", "#!/usr/bin/env node\nrequire('fs').writeFileSync('built.json', '\"built\"')")
        .write("../repository/index.js", "module.exports = 'git'")
        .write(
            "../repository/package.json",
            json!({ "name": "cloned", "version": "1.0.0", "scripts": { "install": probe, "prepare": probe } }).to_string(),
        );
    let (repository, commit) = commit_repository(&project);
    let publish = |name: &str| {
        let script = format!(
            "tar -czf - -C .. {name} | tee ../registry/{name}.tgz | openssl dgst -sha512 -binary | base64 -w0"
        );
        json!({ "version": "1.0.0", "resolved": format!("{url}/{name}.tgz"), "integrity": format!("sha512-{}", project.shell(&script)) })
    };
    let (mut native, mut tool) = (publish("native"), publish("tool"));
    native["hasInstallScript"] = true.into();
    (tool["dev"], tool["bin"]) = (true.into(), json!({ "tool": "tool.js" }));
    let mut manifest = json!({
        "name": "web", "workspaces": ["own"], "bin": "main.js", "scripts": { "build": "tool" },
        "dependencies": { "native": "1.0.0", "cloned": format!("git+{repository}") }, "devDependencies": { "tool": "1.0.0" },
    });
    let lock = json!({ "lockfileVersion": 3, "packages": {
        "": manifest, "own": { "version": "1.0.0" }, "node_modules/own": { "resolved": "own", "link": true },
        "node_modules/native": native, "node_modules/tool": tool,
        "node_modules/cloned": { "version": "1.0.0", "resolved": format!("git+{repository}#{commit}"), "hasInstallScript": true },
    }});
    project
        .write("app/package.json", manifest.to_string())
        .write("app/package-lock.json", lock.to_string())
        .write(
            "app/.npmrc",
            format!(
                "registry={url}/\ncafile={}\n{}/:_authToken={}\n",
                project.path("authority.pem").display(),
                url.trim_start_matches("https:"),
                registry.token
            ),
        )
        .write(
            "app/main.js",
            "console.log(...['native', 'cloned', './built.json', 'own'].map(require))",
        )
        .write("app/own/package.json", r#"{ "name": "own", "version": "1.0.0" }"#)
        .write("app/own/index.js", "module.exports = 'first'");

    assert_eq!(run_program(&project, &["web"]).stdout, "42 git built first\n");
    assert_eq!(registry.take_request_count(), 2);
    project.edit("app/own/index.js", "first", "second");
    let run = run_program(&project, &["web"]);
    assert_eq!(run.stdout, "42 git built second\n");
    assert_only_built(&run, "web");
    project.store(&["build"]).succeeds();
    assert_eq!(project.shell("ls result/app/node_modules"), "cloned\nnative\nown\n");
    assert_eq!(registry.take_request_count(), 0);
    registry.assert_token_is_not_stored(&project);

    let mut stale = manifest.clone();
    stale["dependencies"]["unlocked"] = format!("git+{repository}").into();
    project.write("app/package.json", stale.to_string());
    Run::of(&mut store(&project, &["build"]))
        .fails(1, &["does not have all that package.json asks for"]);
    assert_eq!(registry.take_request_count(), 0);

    manifest["engines"] = json!({ "node": ">=999" });
    project.write("app/package.json", manifest.to_string());
    Run::of(&mut store(&project, &["build"]))
        .fails(1, &["asks for Node.js >=999, but Debian has", r#"buildImage = "node:999""#]);
}

#[test]
#[ignore = "installing npm takes minutes; run it with scripts/test --all"]
fn a_server_keeps_the_coverage_of_earlier_steps_when_it_is_killed() {
    let (project, _) = project_with(
        r#"let app = pkgs.buildNpmPackage { name = "web"; src = ./app; }; in {
          nodes.machine = { systemd.enable = false; environment.systemPackages = [ pkgs.curl ]; jobs.web.exec = "exec ${app}/bin/web-start"; };
          testScript = ''machine.wait_until_succeeds("curl -sf localhost:8080/early")'';
          cases.running = ''machine.succeed("curl -sf localhost:8080/late")'';
          cases.killed = ''machine.succeed("kill -9 $(pidof node)")'';
          cases.exited = ''machine.fail("curl -sf localhost:8080/quit")'';
        }"#,
    );
    project
        .write("app/package.json", r#"{ "name": "web", "scripts": { "start": "node server.js" } }"#)
        .write(
            "app/package-lock.json",
            r#"{ "lockfileVersion": 3, "packages": { "": { "name": "web" } } }"#,
        )
        .write("app/server.js", SERVER)
        .write("app/source.ts", SOURCE)
        .write("app/compiled.js", COMPILED)
        .write("app/compiled.map", SOURCE_MAP);
    Run::of(&mut store(&project, &["vm", "--coverage", "web"])).succeeds();
    assert_eq!(super::missed_lines(&project, "lcov.info", "app/source.ts"), "2");
    for (case, expected) in [("running", "11 12"), ("killed", "6 11 12"), ("exited", "6")] {
        assert_eq!(
            super::missed_lines(&project, &format!("cases/{case}.info"), "app/server.js"),
            expected,
            "{case}"
        );
    }
}
