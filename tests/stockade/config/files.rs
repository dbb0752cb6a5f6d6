//! The config files as people write and save them, and as a hostile repository might.

use super::{PROJECT, USER, WAITS, can_write, fixture, settings, trust};

#[test]
fn a_mistake_names_its_line_and_the_nearest_key() {
    for (file, options) in [(USER, &[][..]), (PROJECT, &[]), ("p.toml", &["--policy", "../p.toml"])]
    {
        let f = fixture();
        for (content, line, detail) in [
            ("# a\nprotet = ['kept']", "line 2", "nearest known key is `protect`"),
            ("\n\nAllow-Host = ['a']", "line 3", "nearest known key is `allow_hosts`"),
            ("\nhide = 'secret'", "line 2", "expected a sequence"),
            ("\ntimeout = 'soon'", "line 2", "`soon`"),
            ("allow_hosts = [\n'a',\n'http://b',\n]", "line 3", "URL"),
            ("\nhide =\u{a0}['kept']", "line 2", "no-break space"),
            ("\nversion = 2", "line 2", "version must be 1"),
            ("\nhide = ['secret, kept']", "line 2", "looks like a list"),
        ] {
            f.write(file, content);
            f.sh(options, "true").exits(125).says(line).says(detail);
        }
        f.sh(&["--no-config"], "true").ok();
    }
    let f = fixture();
    for (file, content, detail) in [
        (USER, "polcy = 'ci'", "nearest known key is `policy`"),
        (USER, "policy = 'absent'", "line 1 of"),
        (USER, "policy = 'ci'\nextends = 'ci'", "mean the same"),
        (PROJECT, "policy = 'team.toml'", "cannot name a file"),
        (PROJECT, "prices = 'prices.json'", "cannot be set by a project"),
    ] {
        f.write(file, content);
        f.sh(&[], "true").refuses("invalid_policy", detail);
        f.write(file, "");
    }
}

#[test]
fn the_users_paths_need_not_exist_in_every_project() {
    let f = fixture();
    f.write(USER, "hide = ['secrets', '.env']");
    assert_eq!(f.sh(&[], "cat secret").ok().stderr, "");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let content = "# café\ntimeout = '1m'\nwrite = ['../outside']\n";
    let windows = format!("\u{feff}{}", content.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (file, source) in [(USER, "config"), (PROJECT, "project")] {
        let f = fixture();
        f.write(file, content);
        trust(&f);
        for saved in [windows.as_bytes(), &utf16] {
            f.write(file, saved);
            assert_eq!(settings(&f, &[]), [format!("timeout_ms 60000 {source}")]);
            assert!(can_write(&f, &[], "../outside/a"));
        }
    }
}

#[test]
fn only_a_small_regular_file_is_read() {
    let f = fixture();
    f.write("home/key", "private words");
    for (make, code, detail) in [
        ("ln -s ~/key", "invalid_policy", "is a link"),
        ("mkfifo", "invalid_policy", "not a regular file"),
        ("mkdir", "invalid_policy", "not a regular file"),
        ("truncate -s 100G", "limit_exceeded", "64 KiB"),
    ] {
        f.host(&format!("rm -rf .stockade.toml; {make} .stockade.toml"));
        assert!(!f.sh(&[], "true").refuses(code, detail).stderr.contains("private"));
        f.run(&["trust", "--yes"]).refuses(code, detail);
        assert!(!f.sh(&["--no-config"], "true").ok().stderr.contains(WAITS));
    }
    f.host("rm .stockade.toml; mkdir -p ~/.config/stockade; mkfifo ~/.config/stockade/config.toml");
    f.sh(&[], "true").refuses("invalid_policy", "not a regular file");
}
