//! The JSON write contract.

use serde_json::{Value, json};

use crate::support::records::with;
use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, OutputOf};

const FILE: &[&str] = &["--contract", "../contract.json"];

fn fixture() -> Fixture {
    let f = Fixture::new();
    for name in ["ws/src/file", "ws/src-old/file", "ws/docs/file", "outside/file"] {
        f.write(name, "");
    }
    f
}

fn contract(f: &Fixture, keys: Value) -> String {
    let contract = with(json!({"execution_root": f.at("ws")}), keys).to_string();
    f.write("contract.json", &contract);
    contract
}

#[test]
fn a_contract_comes_from_a_file_from_stdin_or_from_the_environment() {
    let mut f = fixture();
    let text = contract(
        &f,
        json!({"allowed_prefixes": [" src/ ", "src", "docs"], "markdown_only_prefixes": ["./docs"], "protected_paths": ["src/keep"]}),
    );
    let script = "for path in src/x src/keep src-old/x docs/x.md docs/x.py x; do echo >$path && echo $path; done; true";
    let refused = ["docs/x.py", "src/keep", "src-old/x", "x"].map(|it| format!("write ws/{it} 1"));
    f.sh(FILE, script).ok().prints("src/x\ndocs/x.md");
    assert_eq!(f.denials(), refused);
    let mut from_stdin = f.command(&["run", "--contract", "-", "bash", "-c", script]);
    from_stdin
        .current_dir(f.path("outside"))
        .stdin(std::fs::File::open(f.path("contract.json")).unwrap());
    from_stdin.output_of().ok().prints("src/x\ndocs/x.md");
    assert_eq!(f.denials(), refused);
    f.set("AXM_WRITE_CONTRACT", text);
    f.sh(&[], script).ok().prints("src/x\ndocs/x.md");
    assert_eq!(f.denials(), refused);
    f.sh(&["--policy", "docs"], &script.replace("src/x", "src/y")).ok().prints("docs/x.md");
    assert!(f.denials().contains(&"write ws/src/y 1".into()));
}

#[test]
fn the_variable_only_narrows_and_a_named_contract_may_reach_outside() {
    let mut f = fixture();
    let text = contract(&f, json!({"allowed_prefixes": [".", "../outside"]}));
    table(&f, FILE, &[("echo >../outside/x", Works), ("echo >x", Works), ("echo >.envrc", DENIED)]);
    f.set("AXM_WRITE_CONTRACT", text);
    table(
        &f,
        &[],
        &[("echo >../outside/x", DENIED), ("cat ../outside/file", DENIED), ("echo >x", Works)],
    );
    f.sh(&["--policy", "read-only"], "echo >x").exits(1).says("cannot widen the policy");
    assert_eq!(f.denials(), ["write ws/x 1"]);
    f.set(
        "AXM_WRITE_CONTRACT",
        contract(&f, json!({"execution_root": f.at("outside"), "allowed_prefixes": ["."]})),
    );
    f.sh(&[], "true").refuses("invalid_write_contract", "can only narrow");
}

#[test]
fn the_default_is_no_writes_and_read_roots_limit_reads() {
    let f = fixture();
    contract(&f, json!({"read_roots": [], "allowed_prefixes": null}));
    table(&f, FILE, &[("cat src/file", Works), ("echo >src/x", DENIED)]);
    contract(
        &f,
        json!({"read_roots": ["docs", f.at("outside")], "allowed_prefixes": ["src"], "read_path_aliases": [["/mnt/in", f.at("outside")]]}),
    );
    table(
        &f,
        FILE,
        &[
            ("cat docs/file ../outside/file src/file && echo >src/x && cat src/x", Works),
            ("cat src-old/file", DENIED),
        ],
    );
    let answer = &f.json(&[&["explain"], FILE, &["/mnt/in/file"]].concat())[0];
    assert_eq!(
        [&answer["path"], &answer["read"], &answer["write"]],
        [&json!(f.at("outside/file")), &json!(true), &json!(false)]
    );
}

#[test]
fn what_grants_nothing_or_is_unknown_gets_a_warning() {
    let f = fixture();
    contract(&f, json!({"markdown_only_prefixes": ["docs"], "alowed_prefixes": ["."]}));
    let out = f.sh(FILE, "echo >docs/x.md").exits(1);
    out.says("docs is not an allowed prefix")
        .says("`alowed_prefixes`")
        .says("nearest known key is `allowed_prefixes`");
    assert_eq!(f.denials(), ["write ws/docs/x.md 1"]);
    assert_eq!(f.receipt()["warnings"].as_array().unwrap().len(), 2);
}

#[test]
fn a_malformed_contract_never_falls_back_to_a_default() {
    let mut f = fixture();
    f.link("ws/way-out", "../outside");
    f.write("ws/caf\u{e9}/key", "");
    let python = |root: &str, interpreter: &str| json!({"dependency_environment": {"interpreter": interpreter, "package_root": f.at(root)}});
    for (keys, detail) in [
        (json!({"execution_root": " "}), "execution_root"),
        (json!({"execution_root": "/absent"}), "not a directory"),
        (json!({"allowed_prefixes": "src"}), "allowed_prefixes must be a list"),
        (json!({"allowed_prefixes": [1]}), "list of strings"),
        (json!({"allowed_prefixes": [" "]}), "is blank"),
        (json!({"allowed_prefixes": ["src\\lib"]}), "src\\lib"),
        (json!({"protected_paths": ["cafe\u{301}/key"]}), "NFC or NFD"),
        (json!({"allowed_prefixes": ["way-out"]}), "leaves the workspace"),
        (json!({"read_path_aliases": [["relative", "/"]]}), "absolute"),
        (json!({"read_path_aliases": [["/a", "/etc"]]}), "not one of read_roots"),
        (python("outside", "/usr/bin/python3"), "must equal execution_root"),
        (python("ws", "python3"), "absolute"),
        (python("ws", "/absent/bin/python3"), "cannot be looked up"),
    ] {
        contract(&f, keys);
        f.sh(FILE, "touch ran").refuses("invalid_write_contract", detail);
    }
    for (text, detail) in [
        ("", "EOF"),
        ("[]", "JSON object"),
        ("{}", "execution_root"),
        (r#"{"a": 1, "a": 2}"#, "repeated"),
        ("{\"a\": 1,}", "line 1"),
    ] {
        f.write("contract.json", text);
        f.sh(FILE, "touch ran").refuses("invalid_write_contract", detail);
    }
    f.set("AXM_WRITE_CONTRACT", "{");
    f.sh(&[], "touch ran").refuses("invalid_write_contract", "AXM_WRITE_CONTRACT");
    assert!(!f.exists("ws/ran") && f.sessions() == 0);
}

#[test]
fn a_contract_is_read_as_people_save_it_and_cannot_rewrite_itself() {
    let f = Fixture::new();
    f.write("home/mon projet/données/file", "");
    let text = "\u{feff}{\r\n \"execution_root\": \"~/mon projet/\",\r\n \"allowed_prefixes\": [\"données/\"]\r\n}\r\n";
    f.write("home/mon projet/données/contract.json", text);
    let rows =
        [("echo >données/x", Works), ("echo >x", DENIED), ("echo >données/contract.json", DENIED)];
    table(&f, &["--contract", "../home/mon projet/données/contract.json"], &rows);
}

#[test]
fn a_dependency_environment_makes_its_packages_and_editable_installs_readable() {
    let f = fixture();
    f.host("python3 -m venv --without-pip ../venv && python3 -m venv --without-pip src/venv");
    for name in ["by-path/one.py", "by-finder/two/__init__.py", "extra/three.py", "private/key"] {
        f.write(name, "");
    }
    for venv in ["venv", "ws/src/venv"] {
        let site = f.host(&format!("echo {}/lib/*/site-packages", f.at(venv)));
        f.write(&format!("{}/dep.py", site.trim()), "");
        f.write(
            &format!("{}/editable.pth", site.trim()),
            format!("{}\n{}\n", f.at("by-path"), f.at("private")),
        );
        f.write(
            &format!("{}/__editable___two_finder.py", site.trim()),
            format!("MAPPING = {{'two': '{}'}}", f.at("by-finder/two")),
        );
    }
    let environment = |venv: &str| json!({"interpreter": f.at(&format!("{venv}/bin/python")), "package_root": f.at("ws"), "pythonpath": [f.at("extra")]});
    contract(
        &f,
        json!({"allowed_prefixes": ["src"], "dependency_environments": [environment("venv")]}),
    );
    let import = "PYTHONPATH=../extra ../venv/bin/python -c 'import dep, one, three'";
    table(
        &f,
        FILE,
        &[
            (import, Works),
            ("cat ../by-finder/two/__init__.py", Works),
            ("cat ../private/key", DENIED),
            ("touch ../by-path/x", DENIED),
        ],
    );

    contract(
        &f,
        json!({"allowed_prefixes": ["src"], "dependency_environment": environment("ws/src/venv")}),
    );
    f.sh(FILE, "src/venv/bin/python -c 'import dep'").ok().says("an agent may have written it");
    table(&f, FILE, &[("cat src/file", Works), ("cat ../by-path/one.py", DENIED)]);
}
