//! Other processes' priority, affinity, limits, signals and System V objects are out of reach, and
//! the run's own still work.

use crate::support::table::{Fails, NOT_PERMITTED, Works, table};
use crate::support::{Fixture, OutputOf, Running, Who, is_alive};

/// Makes stockade find a kernel whose Landlock cannot scope signals, as before Linux 6.12.
const OLDER_LANDLOCK: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    long (*real)(long, long, long, long, long, long, long) = dlsym(RTLD_NEXT, "syscall");
    long result = real(number, a, b, c, d, e, f);
    return number == 444 && (int)c == 1 && result > 5 ? 5 : result;
}"#;

#[test]
fn priorities_affinities_and_limits_can_be_set_only_inside_the_run() {
    for who in [Who::Root, Who::User] {
        let f = Fixture::of(who);
        let bystander = Running::of(f.program(&["cat"]));
        let pid = bystander.pid().to_string();
        let describe = format!(
            "ps -o ni=,cls= {pid}; taskset -p {pid}; ionice -p {pid}; cat /proc/{pid}/limits"
        );
        let before = f.host(&describe);
        let first_cpu = "$(taskset -cp $$ | sed 's/.*: //; s/[-,].*//')";
        let changes = [
            "renice -n 5 -p".to_owned(),
            "ionice -c 3 -p".to_owned(),
            "chrt --idle -p 0".to_owned(),
            format!("taskset -cp {first_cpu}"),
            "prlimit --nofile=20 --pid".to_owned(),
        ];
        let mut rows = Vec::new();
        for change in &changes {
            rows.push((format!("sleep 60 & {change} $! && kill $!"), Works));
            // An orphan is the run's too.
            rows.push((format!("{change} $(sleep 60 >/dev/null & echo $!)"), Works));
            rows.push((format!("{change} {pid}"), NOT_PERMITTED));
            rows.push((format!("{change} $PPID"), NOT_PERMITTED));
        }
        rows.extend([
            ("nice -n 3 ionice -c 3 chrt --idle 0 true".to_owned(), Works),
            ("setsid -w sh -c 'renice -n 5 -g $$'".to_owned(), Works),
            (format!("renice -n 5 -g {pid}"), NOT_PERMITTED),
            // The caller's group could become stockade's before the kernel looked.
            ("setsid -w renice -n 5 -g 0".to_owned(), NOT_PERMITTED),
            ("renice -n 5 -g 0".to_owned(), NOT_PERMITTED),
            ("renice -n 5 -p 4194303".to_owned(), Fails("No such process")),
        ]);
        table(&f, &[], &rows.iter().map(|(row, outcome)| (&**row, *outcome)).collect::<Vec<_>>());
        assert_eq!(f.host(&describe), before);
        assert!(f.denials().contains(&format!("process process {pid} 5")), "{:?}", f.denials());
    }
}

#[test]
fn signals_stay_inside_the_run_where_landlock_cannot_scope_them() {
    let mut f = Fixture::new();
    f.write("older.c", OLDER_LANDLOCK);
    f.host("cc -shared -fPIC -o ../older.so ../older.c");
    f.through = vec!["env".into(), format!("LD_PRELOAD={}", f.at("older.so"))];
    signals_stay_inside(&f);
    assert!(f.receipt()["enforcement"]["landlock_abi"].as_u64().unwrap() <= 5);

    let bystander = Running::of(f.program(&["cat"]));
    let set_owner = |owner: &str| format!("probe call fcntl 0 {} {owner}", libc::F_SETOWN);
    let rows = [
        (&*set_owner("$$"), Works),
        (&set_owner(&bystander.pid().to_string()), Fails("EPERM")),
        ("probe call fcntl 0 15 xxxxxxxx", Fails("EPERM")),
        (
            &format!("probe call pidfd_send_signal fd:/proc/{} 9 0 0", bystander.pid()),
            Fails("ENOSYS"),
        ),
    ];
    table(&f, &[], &rows);
}

#[test]
fn signals_stay_inside_the_run_on_this_kernel() {
    signals_stay_inside(&Fixture::new());
}

fn signals_stay_inside(f: &Fixture) {
    let bystander = Running::of(f.program(&["cat"]));
    let pid = bystander.pid();
    let rows = [
        ("sleep 60 & kill $! && wait $!; [ $? = 143 ]", Works),
        ("setsid -w bash -c 'sleep 60 & trap : TERM; kill -- -$$; wait; [ $? != 1 ]'", Works),
        ("probe call tgkill $$ $$ 0", Works),
        (&format!("kill {pid}"), NOT_PERMITTED),
        (&format!("kill -0 {pid}"), NOT_PERMITTED),
        (&format!("kill -- -{pid}"), NOT_PERMITTED),
        (&format!("probe call tgkill {pid} {pid} 15"), Fails("EPERM")),
        (&format!("probe call tkill {pid} 15"), Fails("EPERM")),
        ("kill -9 $PPID", NOT_PERMITTED),
        ("kill 4194303", Fails("No such process")),
    ];
    table(f, &[], &rows);
    assert!(is_alive(&pid.to_string()));
    assert!(!f.receipt()["enforcement"]["not_enforced"].to_string().contains("signals"));

    // stockade is in the agent's process group, and would end the run if it got this signal.
    let script = "mkfifo up; sh -c 'echo >up; exec sleep 60' & cat up; trap '' TERM; kill 0; wait $!; echo $?";
    f.sh(&[], script).ok().prints("\n143");
    assert_eq!(f.receipt()["ending"]["kind"], "completed");
}

#[test]
fn system_v_objects_are_the_runs_own_and_go_with_it() {
    let f = Fixture::of(Who::Root);
    let refused = "probe call shmat 0 0 0; probe call shmctl 0 0 0; probe call semctl 0 0 16 1; probe call semctl 0 0 0
        probe call msgsnd 0 xxxxxxxxx 1 0; probe call msgctl 0 0 0; probe call mq_unlink hosts";
    let own = refused.replace("at 0", "at 1").replace("ctl 0", "ctl 1").replace("snd 0", "snd 1");
    let make =
        "probe call shmget 0 4096 01600; probe call semget 0 1 01600; probe call msgget 0 01600";
    let count = "cat /proc/sysvipc/* | grep -vc key";
    // In a namespace of its own, the objects of each kind are numbered from 0.
    let script = format!(
        "{{ {make}; }} >/dev/null
         \"$0\" run -q -- sh -c '{refused}; echo; {make}; {own}; echo; probe call shmat 1 0 0; {make}; {count}'
         {count}"
    );
    let stockade = crate::support::tools::stockade().to_str().unwrap();
    let out = f.program(&["unshare", "--ipc", "sh", "-c", &script, stockade]).output_of().ok();
    let printed = out.stdout.replace('\n', " ");
    let expected = [
        "EACCES ".repeat(6),
        "EPERM  ".into(),
        "ok ".repeat(9),
        "EPERM  EINVAL ok ok ok 6 3 ".into(),
    ];
    assert_eq!(printed, expected.concat());
    assert_eq!(
        f.denials(),
        ["ipc System V Memory 0 2", "ipc System V Queue 0 2", "ipc System V Semaphores 0 2"]
    );
}

#[test]
fn postgresql_starts_and_answers() {
    let f = Fixture::of(Who::User);
    let script = "PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH; set -e
        initdb --no-sync --auth trust data >/dev/null
        pg_ctl -D data -l log -o \"-h '' -k $TMPDIR\" start >/dev/null
        psql -h $TMPDIR -Atc 'select 6 * 7' postgres
        pg_ctl -D data stop >/dev/null";
    f.sh(&["--timeout", "3m"], script).ok().prints("42");
    // As outside, the cluster keeps its shared memory in /dev/shm.
    f.host("grep -q '^dynamic_shared_memory_type = posix' data/postgresql.conf");
}
