//! Bad input gets a coded error before the agent starts, and leaves nothing half made.

use serde_json::{Value, json};

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Who};

#[test]
fn each_mistake_names_its_cause() {
    let f = Fixture::new();
    f.write("syntax.toml", "version = 1\nwrite = [");
    f.write("key.toml", "wirte = ['.']");
    f.write("type.toml", "\nwrite = '.'");
    f.write("version.toml", "version = 2");
    f.write("loop.toml", "extends = 'loop.toml'");
    f.write("time.toml", "timeout = 'soon'");
    f.write("glob.toml", "protect = ['*.env']");
    f.write("latin1.toml", b"# caf\xe9");
    f.write("huge.toml", "#".repeat(2 << 20));
    for (options, code, detail) in [
        ("--policy ../syntax.toml", "invalid_policy", "syntax.toml: line 2"),
        ("--policy ../key.toml", "invalid_policy", "unknown field `wirte`"),
        ("--policy ../type.toml", "invalid_policy", "line 2 (`write = '.'`)"),
        ("--policy ../version.toml", "invalid_policy", "version must be 1"),
        ("--policy ../loop.toml", "invalid_policy", "circle"),
        ("--policy ../time.toml", "invalid_policy", "time.toml: timeout"),
        ("--policy ../glob.toml", "invalid_write_contract", "*.env"),
        ("--policy ../latin1.toml", "invalid_policy", "UTF-8"),
        ("--policy ../huge.toml", "limit_exceeded", "1 MiB"),
        ("--policy ../absent.toml", "invalid_policy", "absent.toml"),
        ("--policy nameless", "invalid_policy", "nameless"),
        ("--harness ../key.toml", "invalid_harness_contract", "wirte"),
        ("--harness ../version.toml", "invalid_harness_contract", "version: must be 1"),
        ("-C absent", "invalid_arguments", "absent"),
        ("-C ../key.toml", "invalid_arguments", "key.toml"),
        ("--timeout 0", "invalid_arguments", "--timeout"),
        ("--env =x", "invalid_arguments", "--env"),
        ("--env A*B*", "invalid_arguments", "one `*`"),
        ("--label x", "invalid_arguments", "KEY=VALUE"),
        ("--unheard-of", "invalid_arguments", "--unheard-of"),
        ("--events absent/events", "invalid_arguments", "--events"),
    ] {
        let options = [vec!["--receipt", "../receipt.json"], options.split(' ').collect()].concat();
        f.sh(&options, "touch ran").refuses(code, detail);
        let receipt: Value = serde_json::from_str(&f.read("receipt.json")).unwrap();
        assert_eq!([&receipt["version"], &receipt["error"]["code"]], [&json!(1), &json!(code)]);
        std::fs::remove_file(f.path("receipt.json")).unwrap();
    }
    f.sh(&["--receipt", "../outside"], "touch ran").refuses("invalid_arguments", "--receipt");
    f.run(&["run"]).refuses("invalid_arguments", "COMMAND");
    f.run(&["unheard-of"]).refuses("invalid_arguments", "unheard-of");
    assert!(!f.exists("ws/ran") && !f.exists("state"));
}

#[test]
fn a_command_that_cannot_run_exits_126_or_127() {
    let f = Fixture::new();
    f.write("ws/plain", "");
    f.host("echo '#!/absent/interpreter' >orphan; echo 'echo script' >bare; chmod +x orphan bare");
    f.run(&["run", "absent"]).exits(127).says("command_not_found");
    f.run(&["run", "./orphan"]).exits(127).says("interpreter");
    f.run(&["run", "./plain"]).exits(126).says("command_not_executable");
    assert_eq!(f.sessions(), 0);
    f.run(&["run", "./bare"]).ok().prints("script");
}

#[test]
fn an_unwritable_or_full_state_directory_is_refused() {
    let mut f = Fixture::of(Who::User);
    f.set("TMPDIR", f.at("outside"));
    f.host("mkdir -m 500 ../state");
    f.sh(&[], "touch ran").refuses("store_failure", &f.at("state")).says("STOCKADE_HOME");
    f.host("chmod 700 ../state");

    // A file system of the test's own, with room for less than a session's records.
    f.who = Who::Caller;
    let mount = "mount -t tmpfs -o size=4k none ../state; \"$@\"; code=$?; ls ../state/sessions; exit $code";
    f.host("mkdir -p ../full/{ws,state}");
    f.set("STOCKADE_HOME", f.at("full/state"));
    f.through = [
        "env",
        "-C",
        "../full/ws",
        "unshare",
        "--map-root-user",
        "--mount",
        "bash",
        "-c",
        mount,
        "-",
    ]
    .map(Into::into)
    .into();
    f.host("chown -R $(id -u) ..");
    f.sh(&[], "touch ran").refuses("store_failure", "No space left").prints("");
    assert!(!f.exists("ws/ran") && !f.exists("full/ws/ran"));
    assert_eq!(std::fs::read_dir(f.path("outside")).unwrap().count(), 0);
}

#[test]
fn a_policy_is_read_as_people_save_it() {
    let f = Fixture::new();
    f.write("home/données à part/file", "");
    let policy = "version = 1\r\nextends = \"read-only\"\r\nwrite = [\"~/données à part/\", \"./src//\"]\r\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{policy}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    f.write("ws/src/file", "");
    for bytes in [policy.into(), format!("\u{feff}{policy}").into_bytes(), utf16] {
        f.write("home/.config/stockade/policies/mine.toml", bytes);
        let rows = [
            ("touch '../home/données à part/x'", Works),
            ("touch src/x", Works),
            ("touch x", DENIED),
        ];
        table(&f, &["--policy", "mine"], &rows);
    }
}
