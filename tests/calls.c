// Makes a seeded series of file calls in the working directory, so that two runs can be compared.
//
//   calls run SEED COUNT   makes the calls under a stream of signals, and prints each with its result
//   calls dump             prints the tree
//
// The calls stay within the parent of the working directory. Directories stay listable, since the
// broker answers EXDEV to moving one that is not.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <unistd.h>

#define PICK(...) ((long[]){__VA_ARGS__}[below(sizeof((long[]){__VA_ARGS__}) / sizeof(long))])
enum { SLOTS = 6, DESCRIPTOR_LIMIT = 24, LONG_AGO = 1000000000, SYS_FCHMODAT2 = 452 };

static uint64_t state;
static FILE *transcript;
static int slots[SLOTS], fillers[DESCRIPTOR_LIMIT], filled;
// The working directory's own path is longer than PATH_MAX.
static int is_deep;
static volatile sig_atomic_t size_signals;

static unsigned below(unsigned bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

static int one_in(unsigned chances) { return below(chances) == 0; }

static void say(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vfprintf(transcript, format, values);
    va_end(values);
}

static long result(long value) {
    if (value < 0) say(" = %s\n", strerrorname_np(errno));
    else say(" = %ld\n", value);
    return value;
}

// The broker cannot tell where a file lies whose path the kernel cannot give, from its descriptor alone.
static int some_descriptor(void) {
    int fd = one_in(12) ? PICK(-1, 99) : slots[below(SLOTS)];
    struct stat found;
    return is_deep && !fstat(fd, &found) && (!S_ISDIR(found.st_mode) || !found.st_nlink) ? -1 : fd;
}

struct path {
    int dir, climbs;
    char text[2 * PATH_MAX];
};

static void add_name(char *text) {
    if (one_in(40)) {
        int length = PICK(NAME_MAX, NAME_MAX, NAME_MAX + 1);
        memset(text + strlen(text), 'n', length);
    } else {
        strcat(text, (const char *[]){"a", "b", "c", "d", "d", "e", "e", "l", "m"}[below(9)]);
    }
}

static void some_path(struct path *path, int may_use_dir) {
    char names[PATH_MAX] = "", start[PATH_MAX] = "";
    path->dir = may_use_dir && one_in(5) ? some_descriptor() : AT_FDCWD;
    path->climbs = 0;
    for (int left = PICK(1, 1, 1, 1, 2, 2, 3); left; left--) {
        if (one_in(25)) strcat(names, ".");
        else if (*names && !path->climbs && one_in(12)) path->climbs = !!strcat(names, "..");
        else add_name(names);
        if (left > 1 || one_in(14)) strcat(names, one_in(10) ? "//" : "/");
    }
    // Kernels differ on whether a bad path or a full descriptor table is found first.
    if (one_in(80) && !filled) *names = 0;
    say(" (%d, %.40s[%zu]", path->dir, names, strlen(names));
    if (*names && !is_deep && one_in(10)) {
        strcat(getcwd(start, sizeof start), "/");
        say(" absolute");
    } else if (*names && one_in(12)) {
        sprintf(start, "/proc/self/fd/%d/", some_descriptor());
        say(" under %s", start);
    } else if (*names && one_in(25)) {
        size_t length = one_in(3) && !filled ? PATH_MAX : PATH_MAX - 1;
        memset(start, '/', length - strlen(names));
        *start = '.';
        say(" padded to %zu", length);
    }
    sprintf(path->text, "%s%s", start, names);
    say(")");
}

static int is_kind(int dir, const char *path, mode_t kind) {
    struct stat found;
    return !fstatat(dir, path, &found, AT_EMPTY_PATH) && (found.st_mode & S_IFMT) == kind;
}

static mode_t some_mode(int for_directory) {
    mode_t mode = PICK(0644, 0644, 0600, 0755, 0777, 0444, 0200, 0, 01777, 04755, 02775);
    return for_directory ? mode | 0500 : mode;
}

static void keep(int fd, int is_wanted) {
    struct stat found;
    fstat(fd, &found);
    say("  it has flags %o and %d, mode %o, length %ld", fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK),
        fcntl(fd, F_GETFD), found.st_mode, S_ISREG(found.st_mode) ? found.st_size : 0);
    result(S_ISREG(found.st_mode) && !one_in(3) ? write(fd, "0123456789", 1 + below(10)) : 0);
    int *slot = &slots[below(SLOTS)];
    close(is_wanted ? *slot : fd);
    if (is_wanted) *slot = fd;
}

static void open_something(void) {
    struct path path;
    int flags = PICK(O_WRONLY, O_WRONLY, O_RDWR, O_RDWR, O_RDONLY), uses_openat2 = one_in(3);
    static const struct { int flag, chances; } OPTIONS[] = {
        {O_CREAT, 2}, {O_TRUNC, 3}, {O_EXCL, 5}, {O_APPEND, 5}, {O_CLOEXEC, 3}, {O_NOFOLLOW, 8},
        {O_NONBLOCK, 8}, {O_DIRECTORY, 20}, {O_TMPFILE, 25}, {O_PATH, 30}, {O_ACCMODE, 40},
    };
    for (size_t i = 0; i < sizeof OPTIONS / sizeof *OPTIONS; i++)
        if (one_in(OPTIONS[i].chances)) flags |= OPTIONS[i].flag;
    if (one_in(8)) flags = O_RDONLY | O_DIRECTORY;
    say(uses_openat2 ? "openat2" : "openat");
    some_path(&path, 1);
    mode_t mode = some_mode(0);
    struct open_how how = {.mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE || one_in(30) ? mode : 0};
    if (uses_openat2 && !is_deep && strncmp(path.text, "/proc", 5))
        how.resolve = PICK(0, RESOLVE_BENEATH, RESOLVE_IN_ROOT, RESOLVE_NO_SYMLINKS, RESOLVE_NO_MAGICLINKS);
    if (how.resolve == RESOLVE_IN_ROOT || is_kind(path.dir, path.text, S_IFIFO)) flags |= O_NONBLOCK;
    // Through a broken link that ends in a slash, a restricted create fails with another errno.
    if (how.resolve && faccessat(path.dir, path.text, F_OK, 0) && errno != ENOENT) flags &= ~O_CREAT;
    how.flags = flags;
    say(" flags %o mode %o resolve %llx", flags, mode, how.resolve);
    long fd;
    // Any rename on the host can make the kernel give up a restricted walk.
    do fd = uses_openat2 ? syscall(SYS_openat2, path.dir, path.text, &how, sizeof how)
                         : syscall(SYS_openat, path.dir, path.text, flags, mode);
    while (fd < 0 && errno == EAGAIN);
    if (result(fd) >= 0) keep(fd, !path.climbs && one_in(2));
}

static void make_something(void) {
    struct path path;
    char target[PATH_MAX + 1] = "";
    int kind = below(5);
    say(kind < 2 ? "mkdirat" : kind < 4 ? "symlinkat" : "mknodat");
    some_path(&path, 1);
    if (kind < 2) {
        result(syscall(SYS_mkdirat, path.dir, path.text, some_mode(1)));
    } else if (kind < 4) {
        if (one_in(20)) memset(target, 't', PICK(0, PATH_MAX - 1, PATH_MAX));
        else if (one_in(10)) strcpy(target, ".");
        else
            for (int left = PICK(1, 1, 2); left; left--) {
                add_name(target);
                if (left > 1 || one_in(8)) strcat(target, "/");
            }
        say(" to %.40s[%zu]", target, strlen(target));
        result(syscall(SYS_symlinkat, target, path.dir, path.text));
    } else {
        mode_t type = PICK(S_IFIFO, S_IFIFO, S_IFREG, 0, S_IFSOCK, S_IFDIR, S_IFLNK);
        say(" type %o", type);
        result(syscall(SYS_mknodat, path.dir, path.text, type | some_mode(0), 0));
    }
}

static void remove_something(void) {
    struct path path;
    int flags = one_in(40) ? 1 : PICK(0, 0, AT_REMOVEDIR);
    say("unlinkat flags %x", flags);
    some_path(&path, 1);
    result(syscall(SYS_unlinkat, path.dir, path.text, flags));
}

static void rename_or_link(void) {
    struct path from, to;
    int links = one_in(3);
    int flags = links ? PICK(0, 0, AT_SYMLINK_FOLLOW) : PICK(0, 0, 0, RENAME_NOREPLACE, RENAME_EXCHANGE);
    if (one_in(40)) flags = 3;
    say("%s flags %x", links ? "linkat" : "renameat2", flags);
    some_path(&from, 1);
    some_path(&to, 1);
    result(syscall(links ? SYS_linkat : SYS_renameat2, from.dir, from.text, to.dir, to.text, flags));
}

static void change_by_path(void) {
    static char value[65537];
    struct path path;
    int kind = below(7), flags = one_in(30) ? 1 : PICK(0, 0, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH);
    struct timespec times[2] = {{LONG_AGO, 0}, {LONG_AGO + below(99), PICK(0, 5, 0, UTIME_NOW, UTIME_OMIT, -1)}};
    if (one_in(6)) times[0].tv_nsec = UTIME_OMIT;
    say("%s flags %x", (const char *[]){"truncate", "setxattr", "removexattr", "fchmodat", "fchmodat2", "fchownat", "utimensat"}[kind], flags);
    some_path(&path, kind > 2);
    mode_t mode = some_mode(is_kind(path.dir, path.text, S_IFDIR));
    // Kernels differ on whether a bad path or a bad attribute is found first.
    int may_be_bad = !faccessat(path.dir, path.text, F_OK, 0);
    const char *attribute = one_in(15) && may_be_bad ? "" : "user.a";
    if (kind == 0) result(syscall(SYS_truncate, path.text, PICK(0, 3, 64, 65, 5000, -1)));
    if (kind == 1) {
        long size = PICK(0, 1, 9, may_be_bad ? sizeof value : 1);
        long how = PICK(0, 0, XATTR_CREATE, XATTR_REPLACE, may_be_bad ? 8 : 0);
        result(syscall(flags == AT_SYMLINK_NOFOLLOW ? SYS_lsetxattr : SYS_setxattr, path.text, attribute, value, size, how));
    }
    if (kind == 2) result(syscall(flags == AT_SYMLINK_NOFOLLOW ? SYS_lremovexattr : SYS_removexattr, path.text, attribute));
    if (kind == 3) result(syscall(SYS_fchmodat, path.dir, path.text, mode));
    if (kind == 4) result(syscall(SYS_FCHMODAT2, path.dir, path.text, mode, flags));
    if (kind == 5) result(syscall(SYS_fchownat, path.dir, path.text, PICK(-1, getuid(), getuid() + 1), -1, flags));
    if (kind == 6) result(syscall(SYS_utimensat, path.dir, path.text, one_in(5) ? 0 : times, flags));
}

static void change_by_descriptor(void) {
    struct timespec times[2] = {{LONG_AGO, 0}, {LONG_AGO + below(99), 0}};
    int kind = below(5), fd = some_descriptor();
    say("%s %d", (const char *[]){"fchmod", "fchown", "futimens", "fsetxattr", "linkat by descriptor"}[kind], fd);
    if (kind == 0) result(syscall(SYS_fchmod, fd, some_mode(is_kind(fd, "", S_IFDIR))));
    if (kind == 1) result(syscall(SYS_fchown, fd, -1, getgid()));
    if (kind == 2) result(syscall(SYS_utimensat, fd, 0, times, one_in(10) ? AT_SYMLINK_NOFOLLOW : 0));
    if (kind == 3) result(syscall(SYS_fsetxattr, fd, "user.a", "by descriptor", 13, 0));
    if (kind == 4) {
        struct path to;
        char link[32];
        sprintf(link, "/proc/self/fd/%d", fd);
        some_path(&to, 1);
        result(syscall(SYS_linkat, AT_FDCWD, link, to.dir, to.text, AT_SYMLINK_FOLLOW));
    }
}

static void set_limit(int resource, rlim_t value) {
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    setrlimit(resource, &limit);
}

static void change_limits(void) {
    umask(PICK(022, 022, 077, 0, 0227));
    set_limit(RLIMIT_FSIZE, one_in(2) ? 64 : RLIM_INFINITY);
    while (filled) close(fillers[--filled]);
    if (one_in(3)) {
        while ((fillers[filled] = dup(0)) >= 0) filled++;
        // With one descriptor left, it need not be the last.
        if (one_in(3)) {
            close(fillers[0]);
            fillers[0] = fillers[--filled];
        }
    }
    say("limits: %d descriptors filled, %d size signals so far\n", filled, size_signals);
}

static void on_signal(int number) { size_signals += number == SIGXFSZ; }

static void go_deep(void) {
    char name[NAME_MAX + 1] = "";
    memset(name, 'z', NAME_MAX);
    for (int level = 0; level <= PATH_MAX / NAME_MAX; level++)
        if (mkdir(name, 0755) || chdir(name)) exit(98);
    is_deep = 1;
}

static int run(int seed, int count) {
    char *text;
    size_t length;
    transcript = open_memstream(&text, &length);
    state = seed;
    memset(slots, -1, sizeof slots);
    closefrom(3);
    set_limit(RLIMIT_NOFILE, DESCRIPTOR_LIMIT);
    if (seed % 8 == 0) go_deep();
    // Neither handler has SA_RESTART.
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal}, 0);
    sigaction(SIGXFSZ, &(struct sigaction){.sa_handler = on_signal}, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, 0);
    void (*const STEPS[])(void) = {
        open_something, open_something, open_something, make_something, remove_something, remove_something,
        rename_or_link, change_by_path, change_by_path, change_by_descriptor,
    };
    while (count--) {
        if (one_in(30)) change_limits();
        STEPS[below(sizeof STEPS / sizeof *STEPS)]();
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0);
    change_limits();
    fclose(transcript);
    return fwrite(text, 1, length, stdout) != length;
}

// It opens up what it has printed, to look inside.
static void dump(const char *name, int depth) {
    struct stat found;
    char content[PATH_MAX] = "", attribute[32];
    lstat(name, &found);
    printf("%*s%.40s mode %o modified %ld", depth, "", name, found.st_mode, found.st_mtime < LONG_AGO + 99 ? found.st_mtime : 0);
    if (!S_ISLNK(found.st_mode)) chmod(name, 0700);
    printf(" attribute %zd", lgetxattr(name, "user.a", attribute, sizeof attribute));
    if (S_ISLNK(found.st_mode) && readlink(name, content, sizeof content - 1) < 0) exit(98);
    if (S_ISREG(found.st_mode)) {
        int fd = open(name, O_RDONLY);
        ssize_t length = read(fd, content, sizeof content - 1);
        for (ssize_t i = 0; i < length; i++) content[i] = content[i] ? content[i] : '_';
        close(fd);
    }
    if (!S_ISDIR(found.st_mode)) {
        if (!S_ISLNK(found.st_mode)) chmod(name, found.st_mode);
        printf(" names %ld length %ld: %.100s\n", (long)found.st_nlink, found.st_size, content);
        return;
    }
    struct dirent **entries;
    puts("");
    if (chdir(name)) exit(98);
    for (int i = 0, count = scandir(".", &entries, 0, alphasort); i < count; i++)
        if (strcmp(entries[i]->d_name, ".") && strcmp(entries[i]->d_name, "..")) dump(entries[i]->d_name, depth + 1);
    if (depth && chdir("..")) exit(98);
}

int main(int count, char **args) {
    if (count == 4 && !strcmp(args[1], "run")) return run(atoi(args[2]), atoi(args[3]));
    if (count != 2 || strcmp(args[1], "dump")) return 98;
    dump(".", 0);
}
