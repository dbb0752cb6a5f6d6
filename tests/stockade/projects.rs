//! Real projects build with no flags: toolchains are readable, and caches are the workspace's own.

use std::process::Command;

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, OutputOf, files_in};

/// Puts the directory of a real program on the fixture's PATH.
pub fn expose(f: &mut Fixture, program: &str) {
    let found = Command::new("sh")
        .args(["-c", &format!("dirname $(command -v {program})")])
        .output_of()
        .ok();
    f.prepend_path(found.stdout.trim());
}

#[test]
fn cargo_builds_with_a_git_dependency_and_the_second_run_is_offline() {
    let mut f = Fixture::new();
    expose(&mut f, "cargo");
    let home = std::env::var("HOME").unwrap();
    f.set("RUSTUP_HOME", std::env::var("RUSTUP_HOME").unwrap_or(format!("{home}/.rustup")));
    f.write("outside/Cargo.toml", "[package]\nname = 'dep'\nversion = '1.0.0'\nedition = '2021'");
    f.write("outside/src/lib.rs", "pub const WORD: &str = \"built\";");
    f.host("cd ../outside; git init -q; git add .; git -c user.name=a -c user.email=a@example.test commit -qm one");
    f.write(
        "ws/Cargo.toml",
        format!(
            "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\ndep.git = 'file://{}'",
            f.at("outside")
        ),
    );
    f.write("ws/src/main.rs", "fn main() { println!(\"{}\", dep::WORD) }");
    f.sh(&["-r", "../outside"], "cargo build -q && target/debug/app").ok().prints("built");
    assert_eq!(f.denials(), [""; 0]);
    f.host("rm -rf ../outside/.git ../outside/*");
    f.sh(&["-r", "../outside"], "rm -r target && cargo run -q --offline").ok().prints("built");
    assert!(files_in(f.path("home")).is_empty());
}

#[test]
fn npm_installs_a_package_and_runs_its_script() {
    let mut f = Fixture::new();
    expose(&mut f, "npm");
    f.write(
        "ws/package/package.json",
        r#"{"name": "dep", "version": "1.0.0", "bin": {"dep": "main.js"}}"#,
    );
    f.write("ws/package/main.js", "#!/usr/bin/env node\nconsole.log('installed')");
    f.write("ws/package.json", r#"{"dependencies": {"dep": "file:dep.tgz"}}"#);
    f.host("tar czf dep.tgz package");
    f.sh(&[], "npm install --offline --no-audit >&2 && npx --offline dep").ok().prints("installed");
    assert!(f.denials().is_empty() && files_in(f.path("home")).is_empty());
}

#[test]
fn python_makes_a_virtual_environment_and_pip_installs_into_it() {
    let mut f = Fixture::new();
    let bin = Command::new("python3")
        .args(["-c", "import os, sys; print(os.path.dirname(sys.executable))"])
        .output_of()
        .ok();
    f.prepend_path(bin.stdout.trim());
    f.write("ws/wheel/dep.py", "print('installed')");
    f.write("ws/wheel/dep-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1\n");
    f.write(
        "ws/wheel/dep-1.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    f.write("ws/wheel/dep-1.dist-info/RECORD", "");
    f.host("cd wheel; python3 -m zipfile -c ../dep-1-py3-none-any.whl *");
    let script = "python3 -m venv .venv && .venv/bin/pip -q install --no-index dep-*.whl && .venv/bin/python -m dep";
    f.sh(&[], script).ok().prints("installed");
    assert!(f.denials().is_empty() && files_in(f.path("home")).is_empty());
}

#[test]
fn make_builds_in_parallel() {
    let f = Fixture::new();
    (0..8).for_each(|n| f.write(&format!("ws/part{n}.c"), format!("int part{n};")));
    f.write("ws/main.c", "int main(void) { return 7; }");
    f.write("ws/Makefile", "app: main.o parts.a\n\t$(CC) -o $@ $^\nparts.a: $(patsubst %.c,%.o,$(wildcard part*.c))\n\tar rcs $@ $^\n");
    f.sh(&[], "make -sj4 && ./app").exits(7);
    assert_eq!(f.denials(), [""; 0]);
}

#[test]
fn version_managers_find_their_installs_read_only_and_without_their_credentials() {
    let mut f = Fixture::new();
    for (shim, install) in [
        (".cargo/bin/rustc", "${RUSTUP_HOME:-$HOME/.rustup}/toolchains/stable/bin/rustc"),
        (".pyenv/shims/python", "${PYENV_ROOT:-$HOME/.pyenv}/versions/3/bin/python"),
        (
            ".local/share/mise/shims/ruby",
            "${MISE_DATA_DIR:-$HOME/.local/share/mise}/installs/ruby/bin/ruby",
        ),
    ] {
        f.script(&format!("home/{shim}"), &format!("exec {install}"));
        f.script(f.host(&format!("echo {install}")).trim(), "true");
        f.prepend_path(&f.at(&format!("home/{}", shim.rsplit_once('/').unwrap().0)));
    }
    // A uv tool: a link, to a script in a virtual environment, made from a Python that uv keeps.
    f.script(
        "home/.local/share/uv/tools/t/bin/tool",
        "cat $(dirname $(realpath $0))/../lib/x $UV_PYTHON_INSTALL_DIR/3/lib/y",
    );
    f.link("home/.local/bin/tool", "../share/uv/tools/t/bin/tool");
    f.script("home/sdk/go/bin/go", "cat $(dirname $0)/../src/fmt");
    f.prepend_path(&format!("{0}/.local/bin:{0}/sdk/go/bin:{0}:{0}/.local", f.at("home")));
    let files = ".local/share/uv/tools/t/lib/x .local/share/uv/python/3/lib/y sdk/go/src/fmt sdk/go/pkg/tool/x";
    let secrets =
        ".cargo/credentials.toml .local/share/uv/credentials/x .local/share/keyrings/x .npmrc";
    files
        .split(' ')
        .chain(secrets.split(' '))
        .for_each(|name| f.write(&format!("home/{name}"), ""));

    let reads: Vec<_> = secrets.split(' ').map(|name| format!("cat ../home/{name}")).collect();
    let mut rows = vec![
        ("rustc && python && ruby && tool && go", Works),
        ("cat ../home/.cargo/bin/rustc && touch x", Works),
        ("touch ../home/.cargo/bin/x", DENIED),
        ("touch $PYENV_ROOT/shims/x", DENIED),
    ];
    rows.extend(reads.iter().map(|command| (command.as_str(), DENIED)));
    table(&f, &[], &rows);
}

#[test]
fn caches_are_kept_per_workspace_and_apart_from_the_users() {
    let mut f = Fixture::new();
    f.write("home/.cache/tool/entry", "the user's");
    f.set("XDG_CACHE_HOME", f.at("home/.cache"));
    f.host("git init -q");
    let script = "set -e; c=${XDG_CACHE_HOME:-~/.cache}/tool; mkdir -p $c; mktemp >&2; flock $c/lock sh -c \"cat $c/entry || echo warm >$c/entry\"";
    f.sh(&[], script).ok().prints("");
    f.sh(&[], script).ok().prints("warm");
    f.sh(&["-C", "../outside"], script).ok().prints("");
    assert_eq!(
        (f.host("git status --porcelain").as_str(), files_in(f.path("home"))),
        ("", vec![".cache/tool/entry".into()])
    );
    assert_eq!(f.read("home/.cache/tool/entry"), "the user's");
}
