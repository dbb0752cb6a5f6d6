//! The variables that steer a tool come in, and each of the others is named.

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, listed, text};
use crate::tools::{TOKEN, under_home};

fn not_carried(f: &Fixture) -> Vec<String> {
    listed(&f.receipt(), "not_carried", &["what"])
}

#[test]
fn a_build_gives_the_bare_result() {
    let mut f = under_home();
    f.write("extra/word.c", "int word(void) { return 40; }");
    f.write("extra/helper.py", "print('helper')");
    f.write("ws/main.c", "int word(void); int main(void) { return word() + MORE; }");
    f.host("cd ../extra; cc -shared -fPIC word.c -o libword.so");
    for name in ["LIBRARY_PATH", "LD_LIBRARY_PATH", "PYTHONPATH"] {
        f.set(name, format!("{}:/missing", f.at("extra")));
    }
    for (name, value) in
        [("CC", "gcc"), ("CFLAGS", "-DMORE=2"), ("LDLIBS", "-lword"), ("NODE_ENV", "test")]
    {
        f.set(name, value);
    }
    let script = "make -B main; ./main || echo $? $NODE_ENV; python3 -Bc 'import helper'";
    let bare = f.host(script);
    assert!(bare.starts_with("gcc") && bare.ends_with("42 test\nhelper\n"), "{bare}");
    f.sh(&[], script).ok().prints(bare.trim_end());
    assert_eq!(not_carried(&f), [""; 0]);
}

#[test]
fn what_may_hold_a_secret_stays_out_and_is_named() {
    let mut f = under_home();
    f.set("PIP_INDEX_URL", format!("https://user:{TOKEN}@index.test/simple"));
    f.set("MAVEN_OPTS", format!("-Dhttp.proxyPassword={TOKEN}"));
    let secret = [
        "CARGO_REGISTRIES_A_TOKEN",
        "UV_INDEX_A_PASSWORD",
        "npm_config__auth",
        "BUNDLE_A__TEST",
        "DATABASE_URL",
        "SSH_AUTH_SOCK",
    ];
    for name in secret {
        f.set(name, TOKEN);
    }
    f.set("CARGO_HOME", f.at("outside"));

    let out = f.sh(&[], "env").ok().says("not carried in: MAVEN_OPTS");
    // Without its index, pip would ask the public one for a private name.
    assert!(out.stdout.contains("PIP_INDEX_URL=https://index.test/simple\n"));
    let planned = f.run(&["run", "--dry-run", "true"]).ok().stdout;
    assert!(![out.stdout, out.stderr, planned.clone()].concat().contains(TOKEN));
    f.assert_no_file_holds("state", TOKEN);
    let mut expected = [&secret[..], &["MAVEN_OPTS", "CARGO_HOME"]].concat();
    let mut named = not_carried(&f);
    expected.sort();
    named.sort();
    assert_eq!(named, expected);
    for name in expected {
        let line = planned.lines().find(|line| line.starts_with(&format!("not carried  {name}: ")));
        assert!(
            line.is_some_and(|line| line.contains(&format!("--env {name}"))),
            "{name}: {planned}"
        );
    }

    let out = f.sh(&["--env", "MAVEN_OPTS"], "echo $MAVEN_OPTS").ok();
    assert!(out.stdout.contains(TOKEN) && !not_carried(&f).contains(&"MAVEN_OPTS".into()));
    let planned = f.run(&["run", "--env", "MAVEN_OPTS", "--dry-run", "true"]).ok().stdout;
    assert!(planned.contains("MAVEN_OPTS=<hidden>"));
}

#[test]
fn a_search_path_opens_only_what_can_be_trusted_and_says_so() {
    let mut f = under_home();
    for name in ["extra/a", "outside/a", ".ssh/keys/a", ".cargo/a", "neighbour/a"] {
        f.write(name, "");
    }
    f.sh(&[], "ln -s ../outside planted").ok();
    let entries =
        ["extra", "ws/planted", "", ".ssh/keys", ".cargo", "state"].map(|name| f.at(name));
    for name in ["PYTHONPATH", "LD_LIBRARY_PATH"] {
        f.set(name, entries.join(":"));
    }
    table(
        &f,
        &[],
        &[
            ("cat ../extra/a", Works),
            ("touch ../extra/a", DENIED),
            ("cat ../outside/a", DENIED),
            ("cat ../neighbour/a", DENIED),
            ("cat ../.ssh/keys/a", DENIED),
            ("cat ../.cargo/a", DENIED),
            ("ls ../state", DENIED),
        ],
    );
    let warnings = f.receipt()["warnings"].to_string();
    assert!(
        warnings.contains("planted in PYTHONPATH") && !warnings.contains("extra in"),
        "{warnings}"
    );

    f.write("ws/contract.json", r#"{"execution_root": "."}"#);
    table(
        &f,
        &["--contract", "contract.json"],
        &[("cat contract.json", Works), ("cat ../extra/a", DENIED)],
    );
    assert!(f.receipt()["warnings"].to_string().contains("extra in PYTHONPATH"));
}

#[test]
fn only_a_variable_that_opens_a_directory_gives_another_cache() {
    let mut f = under_home();
    let cache = |f: &Fixture| {
        let planned = f.run(&["run", "--dry-run", "--json", "true"]).ok().stdout;
        text(&serde_json::from_str::<serde_json::Value>(&planned).unwrap()["place"]["cache"])
            .to_owned()
    };
    let usual = cache(&f);
    f.set("NODE_ENV", "production");
    f.set("PYTHONPATH", format!("{}:.:/usr/lib", f.at("ws")));
    f.set("GITHUB_TOKEN", TOKEN);
    f.write(".npmrc", "fund=false");
    assert_eq!(cache(&f), usual);
    f.set("PYTHONPATH", f.at("outside"));
    assert_ne!(cache(&f), usual);
}

#[test]
fn a_path_in_an_option_gets_a_warning_and_no_grant() {
    let mut f = under_home();
    f.write("outside/a.h", "");
    f.write("venv/bin/python", "");
    f.prepend_path(&f.at("venv/bin"));
    f.set("VIRTUAL_ENV", f.at("venv"));
    f.set("CFLAGS", format!("-I/usr/include -I{}", f.at("outside")));
    table(&f, &[], &[("cat $VIRTUAL_ENV/bin/python", Works), ("cat ../outside/a.h", DENIED)]);
    assert_eq!(not_carried(&f), [format!("{} in CFLAGS", f.at("outside"))]);
    f.sh(&[], "true").says(&format!("Add `-r {}`", f.at("outside")));
}

#[test]
fn a_link_from_a_run_in_another_workspace_and_a_linked_config_open_nothing() {
    let mut f = Fixture::new();
    for name in ["secret/token", "home/dotfiles/config/gh/token", "plain/module"] {
        f.write(name, "");
    }
    f.link("home/.config", "dotfiles/config");
    f.link("mine", "plain");
    f.sh(&["-C", "../outside"], "ln -s ../secret lib").ok();
    let entries = ["outside/lib", "home/dotfiles", "home/.config", "home/.config/gh", "mine"];
    f.set("PYTHONPATH", entries.map(|entry| f.at(entry)).join(":"));
    let rows = [
        ("cat ../mine/module", Works),
        ("cat ../secret/token", DENIED),
        ("cat ../home/dotfiles/config/gh/token", DENIED),
    ];
    table(&f, &[], &rows);
}

#[test]
fn a_login_shell_keeps_the_users_tools_on_path() {
    let f = Fixture::new();
    f.script("bin/make", "echo mine");
    // The second does what Debian's profile does, whatever this host's is.
    f.sh(&[], "bash -lc make; PATH=/usr/bin:/bin; . ~/.profile; make").prints("mine\nmine");
    f.sh(&[], "PATH=/added:$PATH; . ~/.profile; echo ${PATH%%:*}").prints("/added");
}
