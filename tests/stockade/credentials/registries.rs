//! Package managers read from the user's private registries, and cannot publish to them.

use serde_json::json;

use super::servers::{authorized, guarded, registry};
use super::{PROGRAMS, SECRET, confined, reasons, uses};
use crate::projects::expose;
use crate::support::Fixture;
use crate::support::peer::{Peer, reply};
use crate::tools::under_home;

/// Whatever a tool sends to another host is refused.
fn offline() -> (Fixture, Peer) {
    let mut f = under_home();
    let nowhere = Peer::start(|_, out| reply(out, "403 Forbidden", ""));
    for name in ["HTTP_PROXY", "HTTPS_PROXY"] {
        f.set(name, &nowhere.url);
    }
    f.set("NO_PROXY", "127.0.0.1");
    let server = registry(&f);
    (f, server)
}

/// Installs confined and then bare, each from nothing. Both must print the same, lock file and all.
#[track_caller]
fn assert_same_as_bare(f: &Fixture, tool: &str, script: &str, made: &str) {
    let inside = confined(f, &[], script).ok();
    assert!(
        inside.stdout.contains("private") && !inside.stderr.contains("not carried"),
        "{inside:?}"
    );
    assert_eq!(uses(f), [format!("{tool} read")]);
    f.host(&format!("rm -rf {made}"));
    inside.prints(f.host(script).trim_end());
    f.host(&format!("rm -rf {made}"));
}

/// Publishes `@corp/lib`, whose script leaves a mark, and has `~/.npmrc` name the registry.
pub fn add_npm_package(f: &Fixture, server: &Peer) {
    let Peer { url, address, .. } = server;
    let mut package = json!({"name": "@corp/lib", "version": "1.0.0", "scripts": {"install": "touch ../../../ran"}});
    f.write("outside/package/package.json", package.to_string());
    f.write("outside/package/index.js", "console.log('private')");
    let pack = "mkdir -p www/npm/@corp/lib/-; tar czf - package | tee www/npm/@corp/lib/-/lib-1.0.0.tgz | sha1sum";
    let sum = f.host(&format!("cd ../outside; {pack}"));
    package["dist"] =
        json!({"tarball": format!("{url}/npm/@corp/lib/-/lib-1.0.0.tgz"), "shasum": sum[..40]});
    let index = json!({"name": "@corp/lib", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package}});
    f.write("outside/www/npm/@corp/lib/index.json", index.to_string());
    f.write(
        ".npmrc",
        format!(
            "@corp:registry={url}/npm/\n//{address}/npm/:_authToken={SECRET}\ncafile={}\n\
             ignore-scripts=true\naudit=false\nupdate-notifier=false\nfetch-retries=0\n",
            f.at("ca.pem")
        ),
    );
    f.write("ws/package.json", r#"{"name": "@corp/app", "version": "1.0.0", "license": "MIT", "dependencies": {"@corp/lib": "1"}}"#);
}

pub fn with_npm() -> (Fixture, Peer) {
    let (mut f, server) = offline();
    expose(&mut f, "node");
    f.prepend_path(concat!(env!("CARGO_MANIFEST_DIR"), "/.tools/managers/node_modules/.bin"));
    add_npm_package(&f, &server);
    (f, server)
}

#[test]
fn npm_pnpm_and_yarn_install_a_private_package_with_the_same_lock_file() {
    let (f, _server) = with_npm();
    for (install, lock) in [
        ("npm install", "package-lock.json"),
        ("pnpm install --ignore-scripts", "pnpm-lock.yaml"),
        ("yarn install", "yarn.lock"),
    ] {
        // Yarn reads `~/.npmrc` as a file above the project, which the launch arranges for its projects.
        if lock == "yarn.lock" {
            f.write("ws/yarn.lock", "");
            f.write(".yarnrc", format!("cafile \"{}\"\n", f.at("ca.pem")));
        }
        let script = format!("{install} >&2; node node_modules/@corp/lib; cat {lock}; ls");
        assert_same_as_bare(&f, "npm", &script, &format!("node_modules ran {lock}"));
    }
}

#[test]
fn a_later_run_of_a_session_reaches_the_registry_too() {
    let (f, _server) = with_npm();
    f.sh(&[], "npm view --prefer-online @corp/lib version").ok().prints("1.0.0");
    f.run(&["resume", "-q"]).ok().prints("1.0.0");
}

#[test]
fn the_token_neither_publishes_nor_opens_anything_but_packages() {
    let (f, server) = with_npm();
    let own = format!(
        "--//{}/npm/:_authToken=stockade-stand-in --registry {}/npm/",
        server.address, server.url
    );
    for command in [
        "publish",
        "unpublish -f @corp/lib",
        "deprecate @corp/lib old",
        "dist-tag add @corp/lib@1.0.0 x",
        "token list",
    ] {
        confined(&f, &[], &format!("npm {own} {command}")).exits(1);
        assert!(
            command.contains("dist-tag") || reasons(&f).contains("only to read packages"),
            "{command}: {}",
            reasons(&f)
        );
    }
    let ask = "curl -s --path-as-is -x $(sed -n s/^https-proxy=//p ~/.npmrc) --noproxy '' --cacert $(npm config get cafile)";
    for path in [
        "/npm/-%2fnpm%2fv1%2ftokens",
        "/npm/@corp/..%2f-/npm/v1/tokens",
        "/npmx/lib",
        "/npm/@corp/lib?_method=DELETE",
    ] {
        confined(&f, &[], &format!("{ask} {}{path}", server.url)).ok();
        assert_eq!(uses(&f), [""; 0], "{path}");
    }
    assert!(
        authorized(&server).iter().all(|line| line.starts_with("GET") && !line.contains("tokens"))
    );
}

#[test]
fn a_secret_that_the_server_quotes_is_masked_however_it_comes() {
    let (f, _) = with_npm();
    let server = guarded(&f, |request, out| {
        let text = format!("you sent {}.", request.header("authorization"));
        if request.line.ends_with("packed") {
            let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            std::io::Write::write_all(&mut packer, text.as_bytes())?;
            return reply(out, "200 OK\r\ncontent-encoding: gzip", packer.finish()?);
        }
        reply(
            out,
            &format!(
                "200 OK\r\nset-cookie: session=1\r\nx-echo: {text}\r\ntransfer-encoding: chunked"
            ),
            "",
        )?;
        text.chars().try_for_each(|letter| write!(out, "1\r\n{letter}\r\n").and(out.flush()))?;
        write!(out, "0\r\n\r\n")
    });
    add_npm_package(&f, &server);
    let ask = "curl -si --compressed -x $(sed -n s/^https-proxy=//p ~/.npmrc) --noproxy '' --cacert $(npm config get cafile)";
    let out = confined(&f, &[], &format!("{ask} {0}/npm/packed {0}/npm/pieces", server.url)).ok();
    assert_eq!(
        out.stdout.matches(&format!("you sent Bearer {}.", "*".repeat(SECRET.len()))).count(),
        3,
        "{out:?}"
    );
    assert!(!out.stdout.contains("session"));
}

fn add_wheel(f: &Fixture) {
    f.write("outside/wheel/lib.py", "print('private')");
    f.write(
        "outside/wheel/lib-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: lib\nVersion: 1.0\n",
    );
    f.write(
        "outside/wheel/lib-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    f.write("outside/wheel/lib-1.0.dist-info/RECORD", "");
    let name = "lib-1.0-py3-none-any.whl";
    f.write(
        "outside/www/pypi/simple/lib/index.html",
        format!("<a href=\"../../files/{name}\">{name}</a>"),
    );
    f.host(&format!("cd ../outside/wheel; mkdir ../www/pypi/files; python3 -m zipfile -c ../www/pypi/files/{name} *"));
}

#[test]
fn pip_installs_with_a_password_from_its_index_url_or_from_netrc() {
    let (mut f, server) = offline();
    add_wheel(&f);
    f.host("python3 -m venv venv");
    let script = "venv/bin/pip install -q --no-cache-dir --target site lib; python3 site/lib.py";
    let config = |index: &str| {
        format!("[global]\ncert = {}\ndisable-pip-version-check = true\n{index}", f.at("ca.pem"))
    };
    let with_password = format!("https://user:{SECRET}@{}/pypi/simple", server.address);
    f.write(".config/pip/pip.conf", config(&format!("index-url = {with_password}")));
    assert_same_as_bare(&f, "pip", script, "site");

    f.write(".config/pip/pip.conf", config(&format!("index-url = {}/pypi/simple/", server.url)));
    f.write(".netrc", format!("machine 127.0.0.1\n  login user\n  password {SECRET}\n"));
    assert_same_as_bare(&f, "pip", script, "site");

    f.write(".config/pip/pip.conf", config(""));
    f.write(".netrc", "");
    f.set("PIP_INDEX_URL", with_password);
    assert_same_as_bare(&f, "pip", script, "site");
}

#[test]
fn uv_locks_and_installs_from_a_private_index() {
    let (mut f, server) = offline();
    add_wheel(&f);
    f.link("bin/uv", &format!("{PROGRAMS}/uv"));
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    let index = format!("https://user:{SECRET}@{}/pypi/simple", server.address);
    f.write(".config/uv/uv.toml", format!("[[index]]\nurl = '{index}'\ndefault = true\n"));
    f.write("ws/pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['lib']\n");
    assert_same_as_bare(&f, "uv", "uv run -q python -c 'import lib'; cat uv.lock", ".venv uv.lock");
}

#[test]
fn cargo_builds_with_a_private_crate_and_cannot_publish() {
    let (mut f, server) = offline();
    let url = &server.url;
    expose(&mut f, "cargo");
    let home = std::env::var("HOME").unwrap();
    f.set("RUSTUP_HOME", std::env::var("RUSTUP_HOME").unwrap_or(format!("{home}/.rustup")));
    f.write(
        "outside/corp-1.0.0/Cargo.toml",
        "[package]\nname = 'corp'\nversion = '1.0.0'\nedition = '2021'",
    );
    f.write("outside/corp-1.0.0/src/lib.rs", "pub const WORD: &str = \"private\";");
    let pack = "mkdir -p www/crates/corp/1.0.0; tar czf - corp-1.0.0 | tee www/crates/corp/1.0.0/download | sha256sum";
    let sum = f.host(&format!("cd ../outside; {pack}"));
    let entry = json!({"name": "corp", "vers": "1.0.0", "deps": [], "features": {}, "yanked": false, "cksum": sum[..64]});
    f.write("outside/www/index/co/rp/corp", entry.to_string());
    let config = json!({"dl": format!("{url}/crates"), "api": url, "auth-required": true});
    f.write("outside/www/index/config.json", config.to_string());
    f.write(
        ".cargo/config.toml",
        format!(
            "http.cainfo = '{}'\nregistry.global-credential-providers = ['cargo:token']\n\
             registries.my-corp.index = 'sparse+{url}/index/'\n",
            f.at("ca.pem")
        ),
    );
    f.write(".cargo/credentials.toml", format!("[registries.my-corp]\ntoken = '{SECRET}'\n"));
    let dependency = "[dependencies]\ncorp = { version = '1', registry = 'my-corp' }";
    f.write(
        "ws/Cargo.toml",
        format!("[package]\nname = 'app'\nversion = '1.0.0'\nedition = '2021'\n{dependency}"),
    );
    f.write("ws/src/main.rs", "fn main() { println!(\"{}\", corp::WORD) }");
    assert_same_as_bare(&f, "cargo", "cargo run -q; cat Cargo.lock", "target Cargo.lock");

    for command in ["publish --no-verify", "yank corp@1.0.0"] {
        confined(&f, &[], &format!("cargo {command} --registry my-corp")).exits(101);
        assert!(reasons(&f).contains("only to read packages"), "{}", reasons(&f));
    }
    assert!(authorized(&server).iter().all(|line| line.starts_with("GET")));
}

#[test]
fn go_downloads_a_module_from_a_private_proxy() {
    let (mut f, server) = offline();
    f.prepend_path(PROGRAMS);
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    let module = "module corp.test/lib\n";
    f.write("outside/corp.test/lib@v1.0.0/go.mod", module);
    f.write("outside/corp.test/lib@v1.0.0/private.go", "package lib\n");
    let dir = "www/go/corp.test/lib/@v";
    f.write(&format!("outside/{dir}/v1.0.0.mod"), module);
    f.write(&format!("outside/{dir}/v1.0.0.info"), r#"{"Version": "v1.0.0"}"#);
    f.write(&format!("outside/{dir}/list"), "v1.0.0\n");
    let zip = "import sys, zipfile\nwith zipfile.ZipFile(sys.argv[1], 'w') as z: [z.write(f) for f in sys.argv[2:]]";
    f.host(&format!("cd ../outside; python3 -c \"{zip}\" {dir}/v1.0.0.zip corp.test/*/*"));
    f.write(
        ".config/go/env",
        format!(
            "GOPROXY={}/go\nGONOSUMDB=corp.test\nGOFLAGS=-modcacherw\nGOTOOLCHAIN=local\n",
            server.url
        ),
    );
    f.write(".netrc", format!("machine 127.0.0.1 login user password {SECRET}\nmachine {} login user password {SECRET}\n", server.address));
    let script = "go mod init app; go get corp.test/lib@v1.0.0; go list -f '{{.GoFiles}}' corp.test/lib; cat go.mod go.sum";
    assert_same_as_bare(&f, "go", script, "go.mod go.sum");
}

#[test]
fn maven_reads_a_parent_from_a_private_mirror() {
    let f = under_home();
    let parent = "<groupId>corp</groupId><artifactId>parent</artifactId><version>1</version>";
    let project = |content: String| {
        format!(
            "<project><modelVersion>4.0.0</modelVersion>{content}<packaging>pom</packaging></project>"
        )
    };
    let pom = project(format!("{parent}<properties><word>private</word></properties>"));
    let server = Peer::start(move |request, out| match super::servers::has_secret(request) {
        false => reply(out, "401 Unauthorized\r\nwww-authenticate: Basic realm=\"test\"", ""),
        true if request.line.ends_with("/maven/corp/parent/1/parent-1.pom") => {
            reply(out, "302 Found\r\nlocation: /maven/kept", "")
        }
        true if request.line.ends_with("/maven/kept") => reply(out, "200 OK", &pom),
        true => reply(out, "404 Not Found", ""),
    });
    f.write(
        "ws/pom.xml",
        project(format!(
            "<parent>{parent}</parent><artifactId>app</artifactId><name>${{word}}</name>"
        )),
    );
    f.write(
        ".m2/settings.xml",
        format!(
            "<settings><servers><server><id>corp</id><username>user</username><password>{SECRET}</password></server></servers>\
             <mirrors><mirror><id>corp</id><mirrorOf>*</mirrorOf><url>{}/maven</url></mirror></mirrors></settings>",
            server.url
        ),
    );
    // Bare, Java would take this machine's HOME.
    let script = "MAVEN_OPTS=\"$MAVEN_OPTS -Duser.home=$HOME\" mvn -B validate | grep Building";
    assert_same_as_bare(&f, "maven", script, "target");
}

#[test]
fn npm_gets_a_file_from_elsewhere_on_a_forge_whatever_certificates_the_project_names() {
    let (f, _server) = with_npm();
    let place = "api/v4/projects/7/packages/npm";
    f.host(&format!(
        "cd ../outside/www; mkdir -p {place}/@corp/lib; mv npm/@corp/lib/- {place}/@corp/lib
         sed -i 's,/npm/@corp,/{place}/@corp,' npm/@corp/lib/index.json"
    ));
    f.write("ws/.npmrc", format!("cafile={}", f.at("ca.pem")));
    assert_same_as_bare(
        &f,
        "npm",
        "npm install >&2; node node_modules/@corp/lib",
        "node_modules package-lock.json",
    );
}
