//! A binary that came in a package: where installers put it, and the action's `package` input.
//! python/tests/test_packages.py builds the real packages and installs them.

use serde_json::json;

use crate::action::{act, as_runner};
use crate::support::{Fixture, OutputOf, tools};

#[test]
fn a_run_cannot_replace_the_binary_that_runs_it() {
    let f = Fixture::new();
    for (venv, grants) in [(".venv", &[][..]), ("../outside/venv", &["-w", "../outside"])] {
        let own = format!("{venv}/bin/stockade");
        // As uv installs it: a hard link to a file elsewhere.
        f.host(&format!("mkdir -p {venv}/bin; ln {} {own}", tools::stockade().display()));
        let script = format!(
            r#"echo x >{venv}/bin/other && "$STOCKADE_BIN" --version && ! mv {venv}/bin/other {own} &&
               ! rm {own} && ! mv {venv} {venv}.old"#
        );
        let program = f.at(&format!("ws/{own}"));
        let words = [&[&*program, "run", "-q"], grants, &["--", "sh", "-c", &script]].concat();
        f.program(&words).output_of().ok();
        f.host(&format!("test {own} -ef {}", tools::stockade().display()));
    }
}

/// Small packages, laid out as the real ones, whose `stockade` is a script that says so.
fn with_packages() -> Fixture {
    let mut f = Fixture::new();
    as_runner(&mut f);
    let real = tools::stockade().display();
    f.script("bin/packed", &format!("[ $1 != run ] || echo from the package; exec {real} \"$@\""));
    let control =
        "Package: stockade\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n";
    f.write("outside/deb/DEBIAN/control", control);
    f.host(
        "cd ../outside
         for place in deb/usr/bin stockade-1/bin stockade-1.data/scripts; do
           install -D ../bin/packed $place/stockade
         done
         chmod 755 deb/DEBIAN; dpkg-deb --build deb '../ws/a b.deb'
         tar -czf ../ws/-a.tar.gz stockade-1
         python3 -m zipfile -c ../ws/a.whl stockade-1.data
         python3 -m zipfile -c ../ws/client.whl deb/DEBIAN",
    );
    f
}

#[test]
fn the_action_prefers_a_given_package_and_keeps_the_agent_from_changing_it() {
    let f = with_packages();
    f.link("ws/link.whl", "a.whl");
    for package in ["a.whl", "a b.deb", "-a.tar.gz", "link.whl"] {
        let before = f.read_bytes(&format!("ws/{package}"));
        let command =
            format!(r#"sh -c 'echo x >made && ! echo x >"$0" && ! rm "$0"' './{package}'"#);
        let (log, _) = act(&f, json!({"package": package, "command": command}), 0);
        assert!(log.contains("from the package"), "{log}");
        assert_eq!(f.read_bytes(&format!("ws/{package}")), before);
        let added = f.read("temp/commands/PATH");
        assert!(f.exists(&format!("{}/stockade", added.lines().last().unwrap())));
    }
}

#[test]
fn the_action_refuses_a_bad_package_and_uses_no_other_stockade() {
    let f = with_packages();
    f.host("head -c 100 'a b.deb' >cut.deb; touch empty.tar.gz a.rpm");
    for (package, error) in [
        ("absent.whl", "invalid_arguments"),
        ("a.rpm", "invalid_arguments"),
        ("client.whl", "launch_failed"),
        ("cut.deb", "launch_failed"),
        ("empty.tar.gz", "launch_failed"),
    ] {
        let (log, outputs) = act(&f, json!({"package": package, "command": "touch ran"}), 125);
        assert_eq!(outputs["error"], error, "{log}");
    }
    assert!(!f.exists("ws/ran") && f.read("temp/commands/PATH").is_empty());
}
