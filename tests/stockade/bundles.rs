//! Bundles: what they hold, `import`, and archives that are damaged or hostile.

use std::io::{Read, repeat};

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::stored_sessions::first_release;
use crate::support::records::{append, claude, lines};
use crate::support::{Fixture, files_in, text};
use crate::verify::{key, problems, seeded, two_runs};

/// A tar's entries: the name, kind and content of each.
type Entries = Vec<(String, EntryType, Vec<u8>)>;

fn export(f: &Fixture, name: &str, more: &[&str]) -> String {
    f.run(&[&["export", "--format", "bundle", "-o", &f.at(name)], more].concat()).ok();
    f.at(name)
}

fn entries(bundle: &str) -> Entries {
    let tar = zstd::decode_all(std::fs::File::open(bundle).unwrap()).unwrap();
    let read = |entry: std::io::Result<tar::Entry<&[u8]>>| {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        std::io::copy(&mut entry, &mut content).unwrap();
        (entry.path().unwrap().display().to_string(), EntryType::Regular, content)
    };
    tar::Archive::new(&tar[..]).entries().unwrap().map(read).collect()
}

fn tar_of(entries: &Entries) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, kind, content) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(*kind);
        header.set_size(content.len() as u64);
        if name.len() < 100 {
            // The crate's own way refuses a name that escapes.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_cksum();
            tar.append(&header, &content[..]).unwrap();
        } else {
            tar.append_data(&mut header, name, &content[..]).unwrap();
        }
    }
    tar.into_inner().unwrap()
}

fn bundle_of(tar: impl Read) -> Vec<u8> {
    let frame = zstd::encode_all(tar, 1).unwrap();
    [&frame[..], &[0x50, 0x2a, 0x4d, 0x18, 32, 0, 0, 0], &Sha256::digest(&frame)].concat()
}

fn hex(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn shards_come_together_and_later_runs_are_added() {
    let (one, two, here) = (Fixture::new(), Fixture::new(), Fixture::new());
    two_runs(&one, &["--sign-key", &key(&one, "ci")]);
    two.sh(&[], "echo new >made").ok();
    let (early, other) = (export(&one, "early", &[]), export(&two, "other", &["--unredacted"]));
    let (id, signers) = (one.receipt()["session"].clone(), one.at("ci.signers"));
    here.run(&["import", &early, "--signers", &signers])
        .refuses("invalid_bundle", "--accept-redacted");
    assert_eq!(
        here.json(&["verify", &early, "--signers", &signers, "--accept-redacted"])["checked"],
        "redacted"
    );
    assert_eq!(here.json(&["verify", &other])["checked"], "originals");
    here.run(&["import", &other, "--signers", &signers]).refuses("invalid_bundle", "not signed");
    here.run(&["import", &early, &other]).ok();
    assert_eq!(here.json(&["list"]).as_array().unwrap().len(), 2);
    for (there, id) in [(&one, &id), (&two, &two.receipt()["session"])] {
        for command in ["logs", "diff"] {
            let args = [command, text(id)];
            assert_eq!(here.run(&args).ok().stdout, there.run(&args).ok().stdout);
        }
        assert_eq!(here.json(&["show", text(id)])["seal"], there.receipt()["seal"]);
    }
    assert!(here.run(&["diff", text(&id)]).stdout.contains("+more"));

    one.run(&["resume", "--", "-p"]).ok();
    let late = export(&one, "late", &["--unredacted"]);
    let added = |bundle: &str| here.json(&["import", bundle])["imported"][0]["runs_added"].clone();
    assert_eq!([&early, &late, &late, &early].map(|it| added(it)), [0, 1, 0, 0]);
    assert_eq!(
        here.json(&["verify", text(&id), "--signers", &signers, "--accept-redacted"])["runs"][2]["status"],
        "intact"
    );
    here.run(&["import", &late, "--signers", &signers])
        .refuses("invalid_bundle", "imported before");
    two.run(&[
        "import",
        &export(&here, "again", &[text(&id)]),
        "--signers",
        &signers,
        "--accept-redacted",
    ])
    .ok();
    one.run(&["import", &late]).refuses("invalid_bundle", "this machine's");

    one.host(&format!("rm -r ../state/sessions/{}/runs{{/3,.json}}", text(&id)));
    one.run(&["resume", "--", "-p"]).ok();
    here.run(&["import", &export(&one, "rival", &[])]).refuses("invalid_bundle", "its run 3");
    here.host(&format!("echo >>../state/sessions/{}/runs/1/diff.json", text(&id)));
    assert_eq!(problems(&here, &[text(&id)]), ["1 changed diff.json"]);
    assert_eq!(files_in(here.path("state/incoming")), [""; 0]);
}

#[test]
fn an_imported_session_is_only_ever_read() {
    let f = Fixture::new();
    let dir = two_runs(&f, &[]);
    let (bundle, receipt) = (export(&f, "bundle", &["--unredacted"]), f.receipt());
    let (id, native) = (text(&receipt["session"]), text(&receipt["native_session_ids"][0]));
    // The indexes still point to its id, and its paths are real ones.
    f.host(&format!("rm -r {dir}"));
    f.run(&["import", &bundle]).ok();
    for command in ["resume", "fork", "suggest"] {
        f.run(&[command, id]).refuses("session_execution_incompatible", "imported");
    }
    f.run(&["undo", id]).says("imported").exits(125);
    f.run(&["show"]).refuses("session_not_found", "no session has run");
    f.run(&["claude", "-p", "--resume", native]).refuses("session_not_found", native);
    assert_eq!(f.json(&["show", id])["compatibility"]["execution_allowed"], false);

    f.host(&format!(
        "sed -i 's|\"tmp\": \".*\"|\"tmp\": \"{}\"|' {dir}/runs/2/run.json; rm {dir}/runs/2/receipt.*",
        f.at("outside")
    ));
    f.run(&["list"]).ok();
    assert!(problems(&f, &[id]).contains(&"2 missing receipt.json".into()));
    f.run(&["rm", id]).ok();
    assert!(
        f.exists("outside") && f.sessions() == 0 && f.read("ws/file") == "before\nmore\nmore\n"
    );
}

#[test]
fn a_bundle_is_redacted_unless_the_originals_are_asked_for() {
    let f = Fixture::new();
    let token = format!("ghp_{}", "q7Zk2Xw9Lm4Pv8Rt1Y".repeat(2));
    let said = [claude::prompt(&format!("use {token}")), claude::answer("one", 5, 6)];
    let script = format!(
        "{}mkdir -p $P/$id/subagents; cd $P/$id/subagents; echo {{}} >agent-{token}.jsonl
         echo {token} | gzip >agent-packed.jsonl; echo >>agent-packed.jsonl; echo {token} >{}",
        append("$T", &said),
        f.at("ws/file")
    );
    claude::stand_in(&f, &script);
    f.write("ws/file", "before\n");
    let options = ["--env", "PLAIN=a plain value", "--env", "MY_TOKEN=orchard-plum-41"];
    f.run(&[&options[..], &["claude", "-p"]].concat()).ok();
    f.run(&["context", "set", "n", "k", "\"in the context\""]).ok();
    f.host("cd ../state/sessions/*/runs/1; echo a login >unreturned-login.json");

    let [redacted, whole] =
        [("redacted", &[][..]), ("whole", &["--unredacted"])].map(|(name, more)| {
            let found = entries(&export(&f, name, more));
            let all =
                found.iter().map(|it| format!("file {}\n{}", it.0, String::from_utf8_lossy(&it.2)));
            all.collect::<String>()
        });
    for private in [
        &token,
        "a plain value",
        "orchard-plum-41",
        "file runs/1/undo/",
        "file runs/1/secrets.json",
    ] {
        assert!(whole.contains(private) && !redacted.contains(private), "{private}");
    }
    for never in ["in the context", "a login", "file home"] {
        assert!(!whole.contains(never) && !redacted.contains(never), "{never}");
    }
    let run = &f.json(&["verify", "../redacted"])["runs"][0];
    let (changed, left_out) =
        (run["redacted"]["names"].to_string(), run["left_out"]["names"].to_string());
    assert!(changed.contains("events.jsonl") && !changed.contains("journal"), "{changed}");
    assert!(
        ["agent-packed", "withheld/", "undo/"].iter().all(|it| left_out.contains(it)),
        "{left_out}"
    );
    assert_eq!(f.json(&["verify", "../whole"])["runs"][0]["redacted"]["count"], 0);

    // Redaction must not pass for the cause of an earlier change.
    f.host("cd ../state/sessions/*/runs/1; sed -i s/answer/ANSWER/ events.jsonl");
    assert_eq!(problems(&f, &[&export(&f, "altered", &[])]), ["1 changed events.jsonl"]);
    Fixture::new().run(&["import", &f.at("altered")]).refuses("invalid_bundle", "events.jsonl");
}

#[test]
fn any_change_to_a_bundle_fails() {
    let f = Fixture::new();
    two_runs(&f, &[]);
    f.run(&["verify", &export(&f, "bundle", &[])]).ok();
    let bundle = f.read_bytes("bundle");
    f.write("changed", &bundle);
    f.run(&["verify", "../changed"]).ok();
    let fails = |changed: &[u8]| {
        f.write("changed", changed);
        f.run(&["verify", "../changed"]).exits(1);
    };
    let flipped = |at: usize, flip: u8| {
        let mut changed = bundle.clone();
        changed[at] ^= flip;
        fails(&changed);
    };
    // The frame's header has bits that mean nothing to a decoder.
    (0..8).chain(bundle.len() - 42..bundle.len() - 30).for_each(|at| flipped(at, 0x10));
    fails(&[&bundle[..], b"\0"].concat());
    fails(b"");
    let property = |(at, flip): (Index, u8)| {
        flipped(at.index(bundle.len()), flip);
        fails(&bundle[..at.index(bundle.len())]);
        Ok(())
    };
    seeded(40).run(&(any::<Index>(), 1..=255u8), property).unwrap();
}

#[test]
fn a_forged_manifest_cannot_pass_a_file_off_as_signed() {
    let f = Fixture::new();
    let many = "mkdir -p $P/$id/subagents; for n in {1..120}; do echo {} >$P/$id/subagents/agent-$n.jsonl; done";
    claude::stand_in(&f, many);
    f.run(&["--sign-key", &key(&f, "ci"), "claude", "-p"]).ok();
    let good = entries(&export(&f, "bundle", &["--unredacted"]));
    // Adds a space to a file, and its new digest to these fields of the manifest.
    let forge = |name: &str, fields: &[&str]| {
        let mut entries = good.clone();
        let file = entries.iter_mut().find(|it| it.0 == format!("runs/1/{name}")).unwrap();
        file.2.insert(file.2.len() - 1, b' ');
        let (path, content) = (file.0.clone(), file.2.clone());
        let list = serde_json::Deserializer::from_slice(&good[0].2).into_iter::<Value>();
        let mut list: Vec<_> = list.map(Result::unwrap).collect();
        let line = list.iter_mut().find(|line| line["path"] == path).unwrap();
        line["size"] = content.len().into();
        fields.iter().for_each(|field| line[field] = hex(&content).into());
        entries[0].2 = lines(&list).into();
        f.write("forged", bundle_of(&tar_of(&entries)[..]));
        ["../forged", "--signers", "../ci.signers"]
    };
    assert_eq!(
        problems(&f, &forge("run.json", &["sha256", "original_sha256"])),
        ["1 changed run.json"]
    );
    for name in ["receipt.json", "digests.jsonl"] {
        assert_eq!(problems(&f, &forge(name, &["sha256"])), [format!("1 unsigned {name}")]);
    }
    assert_eq!(problems(&f, &forge("run.json", &["sha256"])), ["1 unsigned manifest.jsonl"]);
    let report = f.json(&["verify", "../forged"]);
    assert_eq!(
        (&report["checked"], &report["runs"][0]["redacted"]["names"]),
        (&json!("redacted"), &json!(["run.json"]))
    );
}

#[test]
fn a_hostile_archive_is_refused_and_leaves_nothing() {
    let (there, f) = (Fixture::new(), Fixture::new());
    there.sh(&[], "true").ok();
    let good = entries(&export(&there, "bundle", &[]));
    let refused = |bundle: Vec<u8>, code: &str, why: &str| {
        f.write("hostile", bundle);
        f.run(&["import", "../hostile", "--max-size", "1M"]).refuses(code, why);
        f.run(&["verify", "../hostile", "--max-size", "1M"]).says(why).exits(1);
        assert!(files_in(f.path("state")).is_empty() && files_in(f.path("outside")).is_empty());
    };
    let line = |path: &str, size: u64| json!({"path": path, "size": size, "sha256": hex(b""), "original_sha256": hex(b"")});
    let with = |listed: &[Value], held: &[(&str, EntryType)]| {
        let mut entries = good.clone();
        entries[0].2.extend(lines(listed).bytes());
        entries.extend(held.iter().map(|(name, kind)| (name.to_string(), *kind, Vec::new())));
        bundle_of(&tar_of(&entries)[..])
    };
    let (absolute, file) = (f.at("outside/file"), EntryType::Regular);
    for path in
        ["../../../../outside/file", "runs/1/evidence/../../../x", &absolute, "runs//1/stdout"]
    {
        refused(with(&[line(path, 0)], &[(path, file)]), "invalid_bundle", "no plain path");
        refused(with(&[], &[(path, file)]), "invalid_bundle", "not next in its manifest");
    }
    for path in ["home/.bashrc", "token.json", "runs/1/keeper", "runs/2/stdout", "runs/01/stdout"] {
        refused(with(&[line(path, 0)], &[(path, file)]), "invalid_bundle", "has no place");
    }
    use EntryType::{Block, Char, Directory, Fifo, GNUSparse, Link, Symlink, XHeader};
    for kind in [Symlink, Link, Char, Block, Fifo, Directory, GNUSparse, XHeader] {
        refused(with(&[], &[("runs/1/stdout", kind)]), "invalid_bundle", "not a regular file");
    }
    refused(with(&[], &[("session.json", file)]), "invalid_bundle", "not next");
    refused(with(&[line("session.json", 0)], &[]), "invalid_bundle", "twice");
    let nested = [line("runs/1/evidence/a", 0), line("runs/1/evidence/a/b", 0)];
    refused(with(&nested, &[]), "invalid_bundle", "a file and a directory");
    refused(with(&[line("runs/1/stdout", 1 << 40)], &[]), "limit_exceeded", "--max-size");
    let deep = |n| line(&format!("runs/1/evidence/{n}{}", "/d".repeat(70)), 0);
    refused(with(&(0..3000).map(deep).collect::<Vec<_>>(), &[]), "limit_exceeded", "200000");
    refused(bundle_of(&tar_of(&good[..2].to_vec())[..]), "invalid_bundle", "it lacks");

    let padded = tar_of(&good);
    refused(bundle_of(padded.chain(repeat(0).take(20 << 20))), "invalid_bundle", "more after");
    for (kind, code, why) in
        [(file, "limit_exceeded", "64 MiB"), (EntryType::GNULongName, "invalid_bundle", "regular")]
    {
        let mut header = tar::Header::new_gnu();
        header.set_path("manifest.jsonl").unwrap();
        header.set_entry_type(kind);
        header.set_size(1 << 40);
        header.set_cksum();
        refused(bundle_of(header.as_bytes().chain(repeat(b'a').take(1 << 20))), code, why);
    }

    // One bad bundle does not keep a good one out, and these tests' own packing is sound.
    f.write("good", with(&[], &[]));
    f.run(&["import", "../hostile", "../good"]).refuses("invalid_bundle", "hostile");
    assert_eq!(f.sessions(), 1);
}

#[test]
fn a_session_with_no_seal_or_of_a_newer_version_travels_and_is_called_unsealed() {
    for (edit, problem) in
        [("", "unsealed"), (r#"0,/"version": 1/s//"version": 7/"#, "unsupported_version")]
    {
        let (f, here) = (first_release(), Fixture::new());
        f.host(&format!("sed -i '{edit}' ../state/sessions/*/{{session,runs/1/r*}}.json"));
        let id = f.json(&["list"])[0]["session"].clone();
        let bundle = export(&f, "bundle", &[text(&id)]);
        here.run(&["import", &bundle]).ok().says("cannot be checked");
        for (f, subject) in [(&f, text(&id)), (&f, &bundle), (&here, text(&id))] {
            assert_eq!(problems(f, &[subject]), [format!("1 {problem} receipt.json")]);
        }
        assert_eq!(here.json(&["show", text(&id)])["usage"]["input"], 100);
        assert!(
            !entries(&bundle)
                .iter()
                .any(|it| ["token", "context", "binding"].iter().any(|name| it.0.contains(name)))
        );
    }
}
