//! As root, the system's private files are out of reach. The tests make their own, on file systems
//! that they mount in a namespace of their own, so the machine's are never opened.

use crate::support::table::{DENIED, Works, table};
use crate::support::{Fixture, Who};

const PLACES: [&str; 5] = ["/etc", "/opt", "/usr/local", "/var/lib/dpkg", "/sys/kernel"];

/// Each command of the fixture finds these places replaced, and filled by `script`.
fn with_system(script: &str) -> Fixture {
    let mut f = Fixture::of(Who::Root);
    let places = PLACES.join(" ");
    let mount = format!(
        "umask 022; cd /
        mount -t tmpfs -o mode=755 none /var; mkdir -p /var/lib/dpkg
        for place in {places}; do mount -t tmpfs -o mode=755 none $place; done
        make() {{ mkdir -p $(dirname $2); echo made >$2; chmod $1 $2; }}
        {script}
        cd $OLDPWD; exec \"$@\""
    );
    f.through = ["unshare", "--mount", "bash", "-ec", &mount, "bash"].map(Into::into).into();
    f
}

const PRIVATE: [&str; 9] = [
    "/etc/shadow",
    "/etc/ssl/private/key",
    "/etc/a/b/c/d/e/f",
    "/opt/app/.env",
    "/opt/app/current/config/production/key",
    "/usr/local/etc/app/deep/er/key",
    "/usr/local/share/app/key",
    "/var/lib/dpkg/lock",
    "/sys/kernel/debug/state",
];
const PUBLIC: [&str; 5] =
    ["/etc/hosts", "/etc/ssl/certs/ca", "/etc/a/b/other", "/opt/app/main", "/sys/kernel/notes"];

fn system() -> Fixture {
    let mut script = String::new();
    for (mode, paths) in [("640", &PRIVATE[..]), ("644", &PUBLIC)] {
        for path in paths {
            script += &format!("make {mode} {path}\n");
        }
    }
    script += "chmod 644 /etc/ssl/private/key /sys/kernel/debug/state
        chmod 710 /etc/ssl/private /sys/kernel/debug; ln -s shadow /etc/link";
    with_system(&script)
}

#[test]
fn root_reads_only_what_any_user_may_and_explain_agrees() {
    let f = system();
    let indirect = ["/etc/link", "/proc/self/root/etc/shadow"];
    let private = PRIVATE.iter().chain(&indirect).map(|path| (format!("cat {path}"), DENIED));
    let public = PUBLIC.iter().map(|path| (format!("cat {path}"), Works));
    let commands: Vec<_> = private.chain(public).collect();
    let mut rows: Vec<_> = commands.iter().map(|(text, outcome)| (&**text, *outcome)).collect();
    rows.push(("ls /etc /etc/ssl /opt/app /usr && cat /proc/self/status", Works));
    for mode in ["full", "landlock"] {
        table(&f, &["--enforcement", mode], &rows);
    }
    let answers = f.json(&[&["explain"], &PRIVATE[..], &PUBLIC].concat());
    for answer in answers.as_array().unwrap() {
        let path = answer["path"].as_str().unwrap();
        assert_eq!(answer["read"], PUBLIC.contains(&path), "{answer}");
        if !PUBLIC.contains(&path) {
            assert_eq!(answer["read_flag"], format!("-r {path}"));
        }
    }
}

#[test]
fn a_private_file_can_be_granted_by_name() {
    let f = system();
    let rows = [
        ("cat /etc/ssl/private/key /opt/app/.env", Works),
        ("echo new >/etc/new && cat /etc/new", Works),
        ("cat /etc/shadow", DENIED),
    ];
    table(&f, &["-r", "/etc/ssl/private", "-r", "/opt", "-w", "/etc/new"], &rows);
}

#[test]
fn a_private_directory_that_is_hidden_cannot_be_listed() {
    let f = with_system("make 600 /etc/keys/inner/key; make 644 /etc/hosts; chmod 700 /etc/keys");
    for hidden in ["/etc/keys", "/etc/keys/inner"] {
        let list = format!("ls {hidden}");
        let rows = [
            ("ls /etc && cat /etc/hosts", Works),
            (&*list, DENIED),
            ("ls /etc/keys/inner", DENIED),
        ];
        table(&f, &["--hide", hidden], &rows);
    }
}

#[test]
fn a_private_workspace_or_toolchain_in_a_system_directory_works() {
    let mut f = with_system(
        "umask 077; make 600 /opt/ws/.env; make 600 /opt/tool/token
        make 700 /opt/tool/bin/tool; echo 'cat /opt/tool/lib/data' >/opt/tool/bin/tool
        make 600 /opt/tool/lib/data",
    );
    f.prepend_path("/opt/tool/bin");
    let rows = [("cat .env && tool", Works), ("cat /opt/tool/token", DENIED)];
    for policy in ["workspace", "read-only"] {
        table(&f, &["-C", "/opt/ws", "--policy", policy], &rows);
    }
}

#[test]
fn another_user_has_no_search_made() {
    let f = Fixture::of(Who::User);
    let plan = f.run(&["run", "--dry-run", "--", "true"]).ok().stdout;
    assert!(plan.contains("/etc (default)") && !plan.contains("withhold"), "{plan}");
}
