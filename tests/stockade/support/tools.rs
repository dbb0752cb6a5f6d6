//! The programs that tests run, in a place that every user can reach.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::OutputOf;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// The checkout may lie in a HOME that `nobody` cannot enter. Hard links make the copies cheap.
static STAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    // `scripts/kernels` prepares one for a machine that has no compiler.
    if let Some(prepared) = std::env::var_os("STOCKADE_TEST_STAGE") {
        return prepared.into();
    }
    let mut hasher = DefaultHasher::new();
    (PROJECT, nix::unistd::geteuid()).hash(&mut hasher);
    let stage = PathBuf::from(format!("/tmp/stockade-tests-{:x}", hasher.finish()));
    fs::create_dir_all(&stage).unwrap();
    let lock = File::open(&stage).unwrap();
    lock.lock().unwrap();
    let script = r#"
        copy() { rm -rf "$2"; cp -al "$1" "$2" 2>/dev/null || { rm -rf "$2"; cp -a "$1" "$2"; }; }
        mkdir -p probe node/bin
        cmp -s "$2" stockade || copy "$2" stockade
        [ probe/probe -nt "$1/tests/probe.c" ] || cc -O1 -Wall -Werror -pthread -o probe/probe "$1/tests/probe.c"
        [ probe/calls -nt "$1/tests/calls.c" ] || cc -O1 -Wall -Werror -o probe/calls "$1/tests/calls.c"
        [ -f "$1/.tools/installed" ] || { echo "run scripts/install-clis first" >&2; exit 1; }
        cmp -s "$1/.tools/installed" clis/installed || copy "$1/.tools" clis
        [ -e node/bin/node ] || copy "$(node -p process.execPath)" node/bin/node
        chmod -R a+rX ."#;
    let mut command = Command::new("sh");
    command
        .args(["-ec", script, "sh", PROJECT, env!("CARGO_BIN_EXE_stockade")])
        .current_dir(&stage)
        .output_of()
        .ok();
    stage
});

pub fn stockade() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| STAGE.join("stockade"));
    &PATH
}

pub fn probe_dir() -> PathBuf {
    STAGE.join("probe")
}

pub fn node() -> PathBuf {
    STAGE.join("node/bin/node")
}

/// The `node_modules` that holds the real CLIs.
pub fn clis() -> PathBuf {
    STAGE.join("clis/node_modules")
}
