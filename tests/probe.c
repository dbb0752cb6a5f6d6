// Makes the system calls that a shell cannot, and simulates lesser hosts.
//
//   probe call NAME [ARG...]            one call; prints "ok" or the errno's name
//   probe connect|listen|send ADDRESS   a unix socket; "@name" is abstract
//   probe deny NAME=ERRNO... -- CMD     runs CMD with these calls failing; "listener" installs one
//   probe abi N -- CMD                  runs CMD with Landlock reporting ABI N
//   probe cut N -- CMD                  kills CMD at its Nth call that changes a file; exits 99 if so
//   probe hop FILE                      forks and exits without end, holding a lock on FILE
//   probe race KIND GOOD BAD            50,000 tries at BAD while a thread keeps swapping it with GOOD
//   probe vanish DIR COUNT              empties DIR/0, DIR/1... while a thread removes each
//   probe terminal                      allocates a terminal and uses it
//   probe storm                         counts calls that ran twice under a stream of signals
//   probe rerun FILE                    writes a script and executes it at once, many times
//   probe unnamed DIR NAME              makes a file with O_TMPFILE and links it in
//   probe openat2 PATH FLAGS RESOLVE    opens a file with that call
//   probe crowd                         opens files while a thread keeps taking the last free descriptor
//   probe ignored                       waits and writes, while signals that it ignores arrive
//   probe blocked KIND                  signals a process whose threads wait on a FIFO
//   probe loopback                      brings the loopback device up, in a new network namespace
//
// An ARG is a number, "cwd", "fd:PATH" or "wfd:PATH" (opened first), or else a string.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CALL(name) {#name, SYS_##name}
static const struct { const char *name; long number; } CALLS[] = {
    CALL(openat), CALL(mkdirat), CALL(mknodat), CALL(unlinkat), CALL(renameat), CALL(renameat2),
    CALL(linkat), CALL(symlinkat), CALL(truncate), CALL(fchmod), CALL(fchmodat), CALL(fchown),
    CALL(fchownat), CALL(utimensat), CALL(setxattr), CALL(lsetxattr), CALL(fsetxattr),
    CALL(removexattr), CALL(lremovexattr), CALL(fremovexattr), CALL(ioctl), CALL(kill), CALL(mount),
    CALL(chroot), CALL(unshare), CALL(setns), CALL(ptrace), CALL(keyctl), CALL(prlimit64),
    CALL(seccomp), CALL(inotify_init1), CALL(inotify_add_watch), CALL(process_vm_readv), CALL(socket),
    CALL(bpf), CALL(getpid), CALL(socketpair), CALL(tgkill), CALL(tkill), CALL(fcntl), CALL(mq_unlink),
    CALL(shmget), CALL(shmat), CALL(shmctl), CALL(semget), CALL(semctl), CALL(msgget), CALL(msgsnd), CALL(msgctl),
    CALL(sched_setparam), {"pidfd_send_signal", 424},
    {"io_uring_setup", 425}, {"clone3", 435}, {"close_range", 436}, {"openat2", 437},
    {"pidfd_getfd", 438}, {"landlock_create_ruleset", 444}, {"landlock_restrict_self", 446},
    {"fchmodat2", 452}, {"setxattrat", 463}, {"file_setattr", 469}, {"x32_getpid", 0x40000027},
#ifdef __x86_64__
    CALL(open), CALL(creat), CALL(mkdir), CALL(mknod), CALL(unlink), CALL(rmdir), CALL(rename),
    CALL(link), CALL(symlink), CALL(chmod), CALL(chown), CALL(lchown), CALL(utime), CALL(utimes),
    CALL(futimesat),
#endif
};

static void fail(const char *what) {
    perror(what);
    exit(99);
}

static long number_of(const char *name) {
    for (size_t i = 0; i < sizeof CALLS / sizeof *CALLS; i++)
        if (!strcmp(CALLS[i].name, name)) return CALLS[i].number;
    fail(name);
    return 0;
}

static int report(long result) {
    puts(result < 0 ? strerrorname_np(errno) : "ok");
    return result < 0;
}

static long argument(const char *text) {
    char *end;
    long number = strtol(text, &end, 0);
    if (*text && !*end) return number;
    if (!strcmp(text, "cwd")) return AT_FDCWD;
    if (strncmp(text, "fd:", 3) && strncmp(text, "wfd:", 4)) return (long)text;
    int fd = open(strchr(text, ':') + 1, *text == 'w' ? O_RDWR : O_RDONLY);
    if (fd < 0) exit(report(fd));
    return fd;
}

static int use_socket(const char *path, int listens) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    if (*path == '@') address.sun_path[0] = 0;
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + strlen(path);
    int server = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    if (listens && (bind(server, (void *)&address, length) || listen(server, 1))) return report(-1);
    return report(connect(client, (void *)&address, length));
}

static int send_datagram(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, pair)) return report(-1);
    return report(sendto(pair[0], "x", 1, 0, (void *)&address, sizeof address));
}

static int install(long call, unsigned action, unsigned flags) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1),
        BPF_STMT(BPF_RET, action),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {4, code};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    int result = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    if (result < 0) fail("seccomp");
    return result;
}

// A child answers the version query and lets every other use of the call through.
static void fake_abi(int version) {
    int listener = install(444, SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER);
    if (fork()) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int fd = 0; fd < 3; fd++) close(fd);
    for (;;) {
        struct seccomp_notif request = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request)) exit(0);
        struct seccomp_notif_resp response = {.id = request.id};
        if (request.data.args[2] == 1) response.val = version;
        else response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
    }
}

// The lock is free again only when the last process of the chain is gone.
static int hop(const char *path) {
    if (flock(open(path, O_RDWR), LOCK_EX)) fail("flock");
    signal(SIGTERM, SIG_IGN);
    for (time_t end = time(0) + 30; time(0) < end && !fork();) setsid();
    return 0;
}

static struct sockaddr_un contested = {.sun_family = AF_UNIX};
static char **names;

static void *flip_name(void *unused) {
    for (unsigned turn = 0;; turn++) {
        strcpy(contested.sun_path, names[turn & 1]);
        for (volatile int spin = 0; spin < 200; spin++);
    }
    return 0;
}

// GOOD and BAD are a directory and a link to a forbidden one, which change places.
static void *flip_link(void *unused) {
    for (;;) syscall(SYS_renameat2, AT_FDCWD, names[0], AT_FDCWD, names[1], 2);
    return 0;
}

// Prints how many tries worked and how many were refused, so that a race that was never run shows.
static int race(const char *kind, char **pair) {
    int links = !strcmp(kind, "link"), worked = 0, refused = 0;
    char *path = contested.sun_path;
    names = pair;
    sprintf(path, links ? "%s/file" : "%s", pair[0]);
    pthread_t thread;
    pthread_create(&thread, 0, links ? flip_link : flip_name, 0);
    for (int try = 0; try < 50000; try++) {
        int fd = -1, result;
        if (!strcmp(kind, "chmod")) result = chmod(path, 0777);
        else if (!strcmp(kind, "unlink")) result = unlink(path);
        else if (!strcmp(kind, "truncate")) result = fd = open(path, O_RDONLY | O_TRUNC);
        else if (!strcmp(kind, "connect")) {
            fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
            result = connect(fd, (void *)&contested, sizeof contested);
        } else if ((result = fd = open(path, O_WRONLY | O_CREAT, 0644)) >= 0) result = write(fd, "x", 1);
        if (result < 0 && errno == EACCES) refused++;
        // The allowed listener accepts nothing, so its queue fills.
        else worked += result >= 0 || errno == EAGAIN;
        if (result == 0 && !strcmp(kind, "unlink")) close(creat(pair[0], 0644));
        close(fd);
    }
    printf("%d %d\n", worked, refused);
    exit(0);
}

static void ignore(int signal) {}

static int storm(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, 0);
    int twice = 0;
    for (int try = 0; try < 2000; try++) {
        int fd = open("file", O_WRONLY | O_CREAT | O_EXCL, 0644);
        twice += fd != 3 || close(fd) || unlink("file") || mkdir("dir", 0755) || rmdir("dir");
    }
    return printf("%d\n", twice) < 0;
}

static int open_by_struct(char **args) {
    struct open_how how = {.flags = atoi(args[1]), .resolve = atoi(args[2])};
    if (how.flags & O_CREAT) how.mode = 0644;
    return report(syscall(SYS_openat2, AT_FDCWD, args[0], &how, sizeof how));
}

static void *take_descriptors(void *unused) {
    for (;;) {
        int fd = dup(0);
        usleep(20);
        close(fd);
        usleep(20);
    }
    return 0;
}

// Goes on until 300 opens of each kind have failed, and prints how many of those left a change.
static int crowd(void) {
    int emptied = 0, made = 0, old = open("old", O_WRONLY | O_CREAT, 0644), fd;
    struct stat found;
    pthread_t thread;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){old + 2, old + 2});
    pthread_create(&thread, 0, take_descriptors, 0);
    for (int failed = 0; failed < 300; close(fd)) {
        if (pwrite(old, "x", 1, 0) != 1) fail("write");
        if ((fd = open("old", O_WRONLY | O_TRUNC)) >= 0) continue;
        failed++;
        emptied += errno != EMFILE || stat("old", &found) || found.st_size == 0;
    }
    for (int failed = 0; failed < 300; close(fd), unlink("new")) {
        if ((fd = open("new", O_WRONLY | O_CREAT | O_EXCL, 0644)) >= 0) continue;
        failed++;
        made += errno != EMFILE || stat("new", &found) == 0;
    }
    printf("%d %d\n", emptied, made);
    exit(0);
}

// Prints the result of a read with a time limit, or of a long write, while a child sends SIGWINCH, which has no handler. The child then reads
// all that is written to the socket.
static long among_ignored_signals(int writes) {
    static char buffer[4 << 20];
    int pair[2], parent = getpid();
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (!writes) setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 200000}, sizeof(struct timeval));
    if (!fork()) {
        close(pair[0]);
        for (int sent = 0; sent < 20; sent++, usleep(2000)) kill(parent, SIGWINCH);
        while (read(pair[1], buffer, sizeof buffer) > 0);
        _exit(0);
    }
    long result = writes ? write(pair[0], buffer, sizeof buffer) : read(pair[0], buffer, 1);
    if (result < 0) report(result);
    else printf("%ld\n", result);
    close(pair[0]);
    return wait(0);
}

static int ignored(void) {
    among_ignored_signals(0);
    among_ignored_signals(1);
    // With this handler the process is traced.
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, 0);
    return among_ignored_signals(1) < 0;
}

static void *open_fifo(void *starts_child) {
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, 0);
    if (starts_child && !fork()) _exit(usleep(100000));
    if (open("fifo", O_WRONLY) < 0) _exit(errno ? 1 : 2);
    return 0;
}

// A traced process waits in the broker. With "child", one of its threads gets an ignored SIGCHLD, and
// both opens must still succeed. With "term", only its second thread can take SIGTERM. With "debug",
// a debugger attaches. Prints how the process ended.
static int blocked(const char *kind) {
    int status, child = (unlink("fifo"), mkfifo("fifo", 0600), fork());
    if (!child) {
        sigset_t all;
        pthread_t thread;
        sigfillset(&all);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, 0);
        pthread_sigmask(SIG_SETMASK, &all, 0);
        pthread_create(&thread, 0, open_fifo, *kind == 'c' ? &all : 0);
        if (*kind != 't') open_fifo(0);
        _exit(pthread_join(thread, 0));
    }
    usleep(400000);
    if (*kind == 'd' && (ptrace(PTRACE_ATTACH, child, 0, 0) || waitpid(child, 0, 0) < 0 || ptrace(PTRACE_DETACH, child, 0, 0)))
        return report(-1);
    if (*kind == 't') kill(child, SIGTERM);
    else open("fifo", O_RDONLY);
    waitpid(child, &status, 0);
    return printf("%d\n", status) < 0;
}

// Each of DIR's files is a second name of a forbidden one, and is removed while it is being opened.
static volatile int contested_link = -1;

static void *remove_links(void *dir) {
    char path[64];
    for (int done = -1;;)
        if (contested_link != done) {
            sprintf(path, "%s/%d", (char *)dir, done = contested_link);
            unlink(path);
        }
    return 0;
}

static int race_removal(char *dir, int count) {
    char path[64];
    pthread_t thread;
    pthread_create(&thread, 0, remove_links, dir);
    for (int number = 0; number < count; number++) {
        sprintf(path, "%s/%d", dir, contested_link = number);
        for (volatile int spin = 0; spin < number % 100 * 300; spin++);
        close(open(path, O_WRONLY | O_TRUNC));
    }
    exit(0);
}

static int rerun(const char *path) {
    for (int try = 0, status; try < 300; try++) {
        // Every other time it is a new file, which is made executable afterwards.
        if (try % 2) unlink(path);
        int fd = try % 2 ? open(path, O_WRONLY | O_CREAT | O_EXCL, 0644) : open(path, O_WRONLY | O_CREAT | O_TRUNC, 0755);
        if (write(fd, "#!/bin/true\n", 12) != 12 || (try % 2 && fchmod(fd, 0755)) || close(fd)) return report(-1);
        if (!vfork()) {
            execl(path, path, NULL);
            _exit(errno);
        }
        if (wait(&status) < 0 || (errno = WEXITSTATUS(status))) return report(-1);
    }
    return report(0);
}

static int unnamed(const char *dir, const char *name) {
    char link[32];
    int fd = open(dir, O_TMPFILE | O_WRONLY, 0644);
    if (fd < 0 || fchmod(fd, 0600)) return report(-1);
    sprintf(link, "/proc/self/fd/%d", fd);
    return report(linkat(AT_FDCWD, link, AT_FDCWD, name, AT_SYMLINK_FOLLOW));
}

// Allocates a terminal, and passes a byte through it by name.
static int own_terminal(void) {
    int master, slave;
    char byte;
    if (openpty(&master, &slave, 0, 0, 0) || (slave = open(ttyname(slave), O_RDWR)) < 0) return report(-1);
    return report(write(slave, "x", 1) < 0 ? -1 : read(master, &byte, 1));
}

static int changes_a_file(long number) {
    static const long calls[] = {
        SYS_mkdirat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat, SYS_symlinkat,
        SYS_mknodat, SYS_fchownat, SYS_fchmodat, SYS_copy_file_range,
#ifdef __x86_64__
        SYS_chmod,
#endif
    };
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (calls[i] == number) return 1;
    return 0;
}

static int cut(int left, char **command) {
    int child = fork(), status;
    if (!child) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        execvp(*command, command);
        fail("exec");
    }
    waitpid(child, &status, 0);
    if (ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL)) fail("ptrace");
    while (!ptrace(PTRACE_SYSCALL, child, 0, 0) && waitpid(child, &status, 0) > 0 && WIFSTOPPED(status)) {
        struct __ptrace_syscall_info call;
        ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call);
        if (call.op == PTRACE_SYSCALL_INFO_ENTRY && changes_a_file(call.entry.nr) && !--left) {
            kill(child, SIGKILL);
            waitpid(child, &status, 0);
            return 99;
        }
    }
    return WEXITSTATUS(status);
}

int main(int count, char **args) {
    if (count < 2) return 98;
    const char *mode = args[1];
    args += 2;
    if (!strcmp(mode, "call")) {
        long a[6] = {0};
        for (int i = 0; i < 6 && args[i + 1]; i++) a[i] = argument(args[i + 1]);
        return report(syscall(number_of(*args), a[0], a[1], a[2], a[3], a[4], a[5]));
    }
    if (!strcmp(mode, "connect") || !strcmp(mode, "listen")) return use_socket(*args, *mode == 'l');
    if (!strcmp(mode, "loopback")) {
        struct ifreq device = {.ifr_name = "lo", .ifr_flags = IFF_UP};
        return ioctl(socket(AF_INET, SOCK_STREAM, 0), SIOCSIFFLAGS, &device);
    }
    if (!strcmp(mode, "send")) return send_datagram(*args);
    if (!strcmp(mode, "cut")) return cut(atoi(*args), args + 2);
    if (!strcmp(mode, "hop")) return hop(*args);
    if (!strcmp(mode, "race")) return race(*args, args + 1);
    if (!strcmp(mode, "terminal")) return own_terminal();
    if (!strcmp(mode, "storm")) return storm();
    if (!strcmp(mode, "openat2")) return open_by_struct(args);
    if (!strcmp(mode, "crowd")) return crowd();
    if (!strcmp(mode, "blocked")) return blocked(*args);
    if (!strcmp(mode, "vanish")) return race_removal(args[0], atoi(args[1]));
    if (!strcmp(mode, "ignored")) return ignored();
    if (!strcmp(mode, "rerun")) return rerun(*args);
    if (!strcmp(mode, "unnamed")) return unnamed(args[0], args[1]);
    for (; strcmp(*args, "--"); args++) {
        if (!strcmp(mode, "abi")) {
            fake_abi(atoi(*args));
        } else if (!strcmp(*args, "listener")) {
            fcntl(install(SYS_acct, SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER), F_SETFD, 0);
        } else {
            long call = number_of(strtok(*args, "="));
            install(call, SECCOMP_RET_ERRNO | atoi(strtok(0, "=")), 0);
        }
    }
    execvp(args[1], args + 1);
    fail(args[1]);
}
