//! What the other CLIs' contracts put into a run. `scripts/conformance` tries it with the real ones.

use serde_json::json;

use crate::support::{Fixture, Out, Running};

const KEY: &str = "dummy-key-of-the-user-0123456789";

/// Runs a `droid` that prints these files, which it opens as the real one does.
fn droid_reads(f: &Fixture, options: &[&str], files: &[&str]) -> Out {
    let print = "import os, sys\nfor name in sys.argv[1:]: \
                 os.write(1, os.read(libc.open(name.encode(), os.O_NONBLOCK), 999))";
    // Python's own `open` adds O_CLOEXEC.
    let program = format!("import ctypes; libc = ctypes.CDLL(None); {print}");
    f.script("bin/droid", &format!("python3 -c '{program}' {}", files.join(" ")));
    f.write("home/src/project/README", "");
    let mut command = f.command(&[options, &["droid"]].concat());
    command.current_dir(f.path("home/src/project"));
    Running::of(command).finish()
}

#[test]
fn droid_finds_the_settings_above_the_project_empty() {
    let f = Fixture::new();
    let settings = json!({"customModels": [{"extraHeaders": {"x": KEY}}]}).to_string();
    f.write("home/dotfiles/droid.json", &settings);
    f.write("home/.factory/other.json", &settings);
    f.link("home/.factory/settings.json", &f.at("home/dotfiles/droid.json"));
    let (users, between) = ("../../.factory/settings.json", "../.factory/settings.local.json");
    let out = droid_reads(&f, &[], &[users]).prints("{}");
    assert!(!out.stderr.contains("not carried in"), "{out:?}");
    droid_reads(&f, &[], &["../../.factory/other.json"]).exits(1).prints("");

    f.write("home/src/.factory/settings.local.json", &settings);
    droid_reads(&f, &[], &[between]).prints("{}").says("so droid finds it empty");
    droid_reads(&f, &["-r", between], &[between]).prints(&settings);
    droid_reads(&f, &["--enforcement", "landlock"], &[users]).prints("").says("and stops at it");
}

#[test]
fn droids_hook_leaves_the_users_hook_files_alone() {
    let f = Fixture::new();
    f.script("bin/droid", "ls ~/.factory; cat ${FACTORY_RUNTIME_SETTINGS_PATH:-/dev/null}");
    let seen = f.run(&["droid"]).stdout;
    assert!(seen.contains("notes-hook") && !seen.contains("hooks.json"), "{seen}");
    f.run(&["--notes", "off", "droid"]).prints("sessions");
}

#[test]
fn a_plugin_adds_a_note_to_a_refused_call_and_keeps_its_result() {
    let f = Fixture::new();
    f.write("home/.pi/agent/extensions/mine.js", "");
    let host = r#"const { default: plugin } = await import(process.cwd() + "/plugin.mjs");
        plugin({ on: (_, handler) => console.log(JSON.stringify(handler({ content: ["out"] }, { cwd: "/" }))) })"#;
    let call = format!("node --input-type=module -e '{host}'");
    let start = "cd ~/.pi/agent/extensions; ls; cp stockade-notes.js ~-/plugin.mjs || exit; cd ~-";
    f.script("bin/pi", &format!("{start}\n{call}\ntouch .stockade.toml\n{call}"));
    let seen = f.run(&["pi"]).stdout;
    let told = r#"{"content":["out",{"type":"text","text":"The stockade sandbox refuses"#;
    assert!(seen.starts_with(&format!("mine.js\nstockade-notes.js\nundefined\n{told}")), "{seen}");
    f.run(&["--notes", "off", "pi"]).prints("mine.js");
}

#[test]
fn a_plugin_cannot_be_written_outside_home() {
    let f = Fixture::new();
    let contract = f.run(&["harness", "show", "pi"]).stdout;
    f.write("own.toml", contract.replace(".pi/agent/extensions/stockade", "../stockade"));
    f.run(&["--harness", "../own.toml", "pi"]).refuses("invalid_harness_contract", "escapes HOME");
}
