//! The keeper with no stockade around it: this test is its supervisor.
//! A keeper is forked from a process with one thread, so there is no test harness.
#![allow(clippy::unwrap_used)]

use std::ffi::CString;
use std::fs;
use std::io::BufReader;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use nix::sys::stat::Mode;
use nix::sys::wait::waitpid;
use stockade_keeper::failure::Step;
use stockade_keeper::protocol::{
    self, Answer, Assignment, Brokering, Command, Go, Landlock, Notice, Question, Report, Wanted,
};
use stockade_keeper::rules::{Grant, Permit, Rules};
use stockade_keeper::sys::{fd, security};

fn main() {
    the_rules_hold_and_the_original_is_saved();
    a_change_fails_if_the_supervisor_does_not_answer();
    a_failed_launch_names_its_step_and_errno();
    a_confined_run_does_not_start_without_a_filter();
    println!("the keeper ran alone: 4 passed");
}

fn a_confined_run_does_not_start_without_a_filter() {
    let mut world = World::new();
    world.filter.clear();
    let Report::Failed(failure) = world.run("/bin/sh", "", None) else { panic!() };
    assert!(matches!(failure.step, Step::InstallListener), "{failure:?}");
    assert_eq!(failure.errno, libc::EINVAL);
}

fn the_rules_hold_and_the_original_is_saved() {
    let world = World::new();
    let script = "echo new >old; echo x >protected; echo x >../outside; cat ../journal";
    let Report::Ended(outcome) = world.run("/bin/sh", script, Some(Wanted::All)) else { panic!() };
    assert_eq!((outcome.exit.code, outcome.cause), (Some(1), None));
    assert_eq!(world.read("workspace/old"), "new\n");
    assert_eq!(world.read("saved"), "before");
    assert_eq!(world.read("workspace/protected"), "before");
    assert!(!world.path("outside").exists());
    assert_eq!(world.read("own/errors").matches("Permission denied").count(), 3);
    assert_eq!(world.read("journal").matches(r#""denied":{"operation":"write""#).count(), 2);
}

fn a_change_fails_if_the_supervisor_does_not_answer() {
    let world = World::new();
    let Report::Ended(outcome) = world.run("/bin/sh", "echo new >old", None) else { panic!() };
    assert_ne!(outcome.exit.code, Some(0));
    assert_eq!(world.read("workspace/old"), "before");
    assert!(world.read("own/errors").contains("Broken pipe"));
}

fn a_failed_launch_names_its_step_and_errno() {
    let Report::Failed(failure) = World::new().run("/bin/no-such-program", "", None) else {
        panic!()
    };
    assert!(matches!(failure.step, Step::Execute), "{failure:?}");
    assert_eq!(failure.errno, libc::ENOENT);
}

/// Sends `openat` to the broker, which is all that these scripts need.
fn filter() -> Vec<security::Instruction> {
    let code = |code: u32| code as u16;
    vec![
        // The call's number comes first in what a filter is given.
        (code(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS), 0, 0, 0),
        (code(libc::BPF_JMP | libc::BPF_JEQ), 0, 1, libc::SYS_openat as u32),
        (code(libc::BPF_RET), 0, 0, libc::SECCOMP_RET_USER_NOTIF),
        (code(libc::BPF_RET), 0, 0, libc::SECCOMP_RET_ALLOW),
    ]
}

struct World {
    _dir: tempfile::TempDir,
    root: PathBuf,
    filter: Vec<security::Instruction>,
}

impl World {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let world = Self { root: dir.path().canonicalize().unwrap(), _dir: dir, filter: filter() };
        fs::create_dir(world.path("workspace")).unwrap();
        fs::create_dir(world.path("own")).unwrap();
        for name in ["workspace/old", "workspace/protected"] {
            fs::write(world.path(name), "before").unwrap();
        }
        nix::unistd::mkfifo(&world.path("stop"), Mode::S_IRWXU).unwrap();
        world
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn assignment(&self, program: &str, script: &str) -> Assignment {
        let system = ["/usr", "/bin", "/lib", "/lib64", "/etc", "/proc"];
        let system = system.into_iter().filter_map(|dir| Path::new(dir).canonicalize().ok());
        let mut grants: Vec<_> = system.map(|path| Grant { path, permit: Permit::Read }).collect();
        grants.push(Grant { path: "/dev/null".into(), permit: Permit::Device });
        grants.push(Grant { path: self.path("workspace"), permit: Permit::Write });
        grants.push(Grant { path: self.path("own"), permit: Permit::Own });
        let script = format!("exec 2>../own/errors; {script}");
        Assignment {
            command: Command {
                workspace: self.path("workspace"),
                program: CString::new(program).unwrap(),
                argv: ["sh", "-c", &script].map(|it| CString::new(it).unwrap()).into(),
                env: vec![c"PATH=/usr/bin:/bin".into()],
                descriptors: Vec::new(),
            },
            journal_limit: u64::MAX,
            user: None,
            rules: Rules {
                grants,
                protected: vec![self.path("workspace/protected")],
                ..Rules::default()
            },
            landlock: Some(Landlock { abi: security::landlock_abi().unwrap(), has_scopes: false }),
            filter: self.filter.clone(),
            brokering: Some(Brokering { fence: None, traps: Vec::new(), judged: None }),
            timeout_ms: Some(60_000),
            stop_fifo: self.path("stop"),
            journal: self.path("journal"),
        }
    }

    /// Answers the keeper's one question and its notice, or hangs up.
    /// Returns the keeper's last report.
    fn run(&self, program: &str, script: &str, answer: Option<Wanted>) -> Report {
        let (keeper, socket) = stockade_keeper::fork().unwrap();
        let (questions, theirs) = UnixStream::pair().unwrap();
        let (notices, sender) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::empty()).unwrap();
        let notices = UnixStream::from(notices);
        fd::send(&socket, &[0, 1, 2, theirs.as_raw_fd(), sender.as_raw_fd()]).unwrap();
        drop((theirs, sender));
        protocol::send(&socket, &self.assignment(program, script)).unwrap();
        protocol::send(&socket, &Go).unwrap();
        if let Some(wanted) = answer {
            let question = protocol::receive(&mut BufReader::new(&questions)).unwrap();
            assert!(matches!(question, Question::Directory(dir) if dir == self.path("workspace")));
            protocol::send(&questions, &Answer { reply: Ok(wanted), watch: Vec::new() }).unwrap();
            let mut packet = [0; 4096];
            let (length, mut pipes) = fd::receive_with(&notices, &mut packet).unwrap();
            let notice = serde_json::from_slice(&packet[..length]).unwrap();
            let Notice::Before { path, .. } = notice else { panic!() };
            fs::copy(path, self.path("saved")).unwrap();
            protocol::send(fs::File::from(pipes.remove(0)), &Ok::<(), i32>(())).unwrap();
        }
        drop(questions);
        let mut reports = BufReader::new(&socket);
        let last = std::iter::from_fn(|| protocol::receive(&mut reports).ok()).last();
        waitpid(keeper, None).unwrap();
        last.unwrap()
    }
}
