//! The user's own tool files, and what a settings file can and cannot bring in.

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Who};
use crate::tools::TOKEN;

const FILE: &str = "home/.config/stockade/tools/mine.toml";

/// The first TOML block in the manual.
fn example() -> &'static str {
    let manual = include_str!("../../docs/tools.md");
    manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap()
}

#[test]
fn the_manuals_example_adds_a_tool() {
    let mut f = Fixture::new();
    f.write(FILE, example());
    f.write("home/.acme/sdks/1/lib", "");
    f.write("home/.acme/config.toml", format!("jobs = 2\nlicence = '{TOKEN}'"));
    f.set("ACME_PROFILE", "fast");
    f.set("ACME_TOKEN", TOKEN);
    table(
        &f,
        &[],
        &[
            ("test $ACME_PROFILE,$ACME_TOKEN = fast, && mkdir $ACME_CACHE", Works),
            ("cat $ACME_SDKS/1/lib && grep 'jobs = 2' ~/.acme/config.toml", Works),
            ("cat ../home/.acme/config.toml", DENIED),
        ],
    );
    f.sh(&[], "test -d $ACME_CACHE").ok();
    f.assert_no_file_holds("state", TOKEN);
}

#[test]
fn a_file_replaces_the_built_in_one_of_its_name() {
    let f = Fixture::new();
    f.sh(&[], "printenv TMPPREFIX").ok();
    f.write("home/.config/stockade/tools/zsh.toml", "");
    f.sh(&[], "printenv TMPPREFIX").exits(1);
}

#[test]
fn a_faulty_file_refuses_the_launch() {
    let f = Fixture::new();
    for (content, detail) in [
        ("[variables]\npas = []", "unknown field `pas`"),
        ("version = 2", "version 2"),
        ("variables.pass = ['A, B']", "`A, B` is not a variable's name"),
        ("variables.set = { HOME = '/' }", "`HOME` is not a variable that a tool can set"),
        ("[[installs]]\nfrom = ['sdk']", "must start with `~/`"),
        ("[[settings]]\nfile = '../x'\nformat = 'toml'", "`../x` must be a relative path"),
        ("ancestors.files = { a = 'lines' }", "need `commands`"),
    ] {
        f.write(FILE, content);
        f.sh(&[], "true").refuses("invalid_policy", detail).says("mine.toml");
    }
    assert_eq!(f.sessions(), 0);
}

#[test]
fn a_run_cannot_write_a_tool_file_for_the_next() {
    let f = Fixture::new();
    f.write(FILE, "");
    table(
        &f,
        &["-w", "../home"],
        &[("touch ../home/other", Works), (&format!("echo >> ../{FILE}"), DENIED)],
    );
    f.write("ws/tool.toml", "");
    f.link("home/.config/stockade/tools/linked.toml", &f.at("ws/tool.toml"));
    f.sh(&[], "true").refuses("invalid_policy", "which an agent can write");
}

#[test]
fn settings_open_their_certificates_and_no_key() {
    let f = Fixture::new();
    f.write("outside/ca.pem", "-----BEGIN CERTIFICATE-----");
    f.write("outside/both.pem", "-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----");
    f.write("outside/planted.pem", "-----BEGIN CERTIFICATE-----");
    f.write("home/.npmrc", format!("cafile={}", f.at("outside/ca.pem")));
    f.write("home/.pip/pip.conf", format!("[global]\ncert = {}", f.at("outside/both.pem")));
    f.write("ws/yarnrc", format!("cafile {}", f.at("outside/planted.pem")));
    f.link("home/.yarnrc", &f.at("ws/yarnrc"));
    table(
        &f,
        &[],
        &[
            ("cat ../outside/ca.pem", Works),
            ("cat ../outside/both.pem", DENIED),
            ("cat ../outside/planted.pem", DENIED),
        ],
    );
}

#[test]
fn settings_that_do_not_parse_stay_out_and_the_launch_says_so() {
    let f = Fixture::new();
    f.write("home/.config/uv/uv.toml", format!("password = {TOKEN}"));
    let out =
        f.sh(&[], "ls -A ~").ok().prints(".profile").says("uv.toml: it cannot be read or parsed");
    assert!(!out.stderr.contains(TOKEN));
}

#[test]
fn a_copy_in_the_cache_does_not_follow_a_planted_link() {
    let f = Fixture::new();
    f.write("outside/config.toml", "the user's");
    f.sh(&[], &format!("ln -s {} $CARGO_HOME", f.at("outside"))).ok();
    f.write("home/.cargo/config.toml", "build.jobs = 1");
    f.sh(&[], "grep jobs $CARGO_HOME/config.toml").ok().prints("jobs = 1");
    assert_eq!(f.read("outside/config.toml"), "the user's");
}

#[test]
fn runs_that_start_together_each_find_the_copy() {
    let f = Fixture::new();
    f.write("home/.cargo/config.toml", "build.jobs = 1");
    let args = ["run", "-q", "sh", "-c", "grep jobs $CARGO_HOME/config.toml"];
    let runs: Vec<_> = (0..16).map(|_| f.start(&args)).collect();
    for run in runs {
        run.finish().ok().prints("jobs = 1");
    }
}

#[test]
fn a_wrapper_runs_in_each_kind_of_run_and_is_gone_afterwards() {
    let f = Fixture::of(Who::Root);
    f.host("chmod a+rx .. ../bin");
    f.script("bin/acme", "echo \"$@\"");
    f.write(FILE, "commands = ['acme']\nwrapper.script = 'exec \"$program\" wrapped \"$@\"'");
    let mut kinds = vec![["--enforcement", "full"], ["--enforcement", "landlock"], ["--hide", "x"]];
    // A user namespace has no second user to change to.
    if nix::unistd::geteuid().is_root() {
        kinds.push(["--user", "65534"]);
    }
    for options in kinds {
        f.sh(&options, "acme 'a b'").ok().prints("wrapped a b");
        f.run(&["resume"]).ok().prints("wrapped a b");
    }
    assert_eq!(f.host("find ../state -name wrappers"), "");
}
