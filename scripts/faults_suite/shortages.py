"""Runs short of disk space, descriptors and inotify watches, always within limits of its own."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from . import processes
from .world import Ended, World, contents, expect, read_until, refusals_in, same, warns

CLONE_NEWNS, CLONE_NEWUSER, MNT_DETACH, PAGE = 0x20000, 0x10000000, 2, 4096

SHORTAGES = ("No space left", "Too many open files")

# Works in three stages, and waits after each for as long as its `hold` file is there.
IN_STAGES = """
my ($recorded, $refused) = (0, 0);
for my $stage (1 .. 3) {
    for my $round (1 .. 25) {
        $recorded += !!respond;
        $refused += !trespass("$stage-" . $round % 20) && !!$!{EACCES};
        put '>>', 'edited', "$round\\n" x 500;
        put '>', "new-$stage-$round", 'text';
    }
    print "stage $stage\\n";
    nap 0.005 while -e "../bin/hold-$stage";
}
unlink 'removed';
print "$recorded $refused\\n";
"""


@contextlib.contextmanager
def small_disk(world: World, place: Path) -> Iterator[None]:
    """Puts a 4 MiB tmpfs at `place`, in a mount namespace that only this scenario sees."""
    uid, gid = os.getuid(), os.getgid()
    processes.call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
        Path("/proc/self", name).write_text(text)
    processes.call("mount", b"tmpfs", bytes(place), b"tmpfs", 0, b"size=4m,mode=700")
    try:
        world.stand_in(IN_STAGES)
        yield
    finally:
        processes.call("umount2", bytes(place), MNT_DETACH)


def fill(place: Path, spare_pages: int = 0) -> None:
    """A live run may be writing too, so the free room cannot be known beforehand."""
    with (place / "filler").open("wb", buffering=0) as filler:
        while os.statvfs(place).f_bavail > spare_pages:
            try:
                filler.write(bytes(PAGE))
            except OSError as error:
                expect(error.errno == errno.ENOSPC, f"the filler failed: {error}")


def full_during(world: World, place: Path, stages: range) -> Ended:
    """A run whose disk is full in these stages, of which the fourth is the run's end."""
    world.reset()
    holds = {stage: world.root / f"bin/hold-{stage}" for stage in (1, 2, 3)}
    for hold in holds.values():
        hold.touch()
    run = world.start()
    for stage, hold in holds.items():
        read_until(run, f"stage {stage}")
        if stage + 1 == stages.start:
            fill(place)
        elif stage + 1 == stages.stop:
            (place / "filler").unlink()
        hold.unlink()
    ended = world.finish_run(run)
    same("the writes that failed with EACCES", ended.stdout.split()[-1:], ["75"])
    return ended


def expect_no_room(ended: Ended) -> None:
    expect(ended.code == 125 and "No space left" in ended.stderr, f"it did not fail for want of room: {ended}")


def check_account(world: World, ended: Ended) -> str:
    """Each figure is true or says that it is not. Returns a word for how the run went."""
    if not ended.stdout and not world.sessions():
        expect(ended.code in (125, 126) and "stockade: " in ended.stderr, f"no coded error: {ended}")
        expect(any(shortage in ended.stderr for shortage in SHORTAGES), f"no shortage is named: {ended}")
        same("the workspace", contents(world.workspace), world.original)
        return "refused"
    receipt = world.receipt()
    expect(receipt["ending"]["kind"] != "killed", f"nothing was killed: {receipt['ending']}")
    expect(receipt["evidence"]["status"] != "altered", f"nothing was altered: {receipt['evidence']}")
    recorded, refused = map(int, ended.stdout.split()[-2:]) if ended.stdout else (0, 0)
    responses = receipt["usage"]["responses"] or 0
    is_whole = receipt["evidence"]["status"] == "complete"
    expect(responses == recorded if is_whole else responses <= recorded + 1, f"{responses} responses of {recorded}")
    if receipt["denials"] is None:
        expect(warns(receipt, "changes and refusals are unknown"), "the refusals are missing")
        return "said what was lost"
    if not warns(receipt, "refusals are a lower bound"):
        same("the refusals", refusals_in(receipt), refused)
    if receipt["undo_left_out"] == []:
        world.undo()
    return "whole" if is_whole and not receipt["warnings"] else "said what was lost"


def state_disk(world: World) -> str:
    seen = Counter[str]()
    with small_disk(world, world.state):
        for spare_pages in range(0, 48, 2):
            world.reset()
            fill(world.state, spare_pages)
            ended = world.run()
            (world.state / "filler").unlink()
            seen[check_account(world, ended)] += 1
        for stages in range(2, 5), range(4, 5), range(2, 3), range(2, 4):
            ended = full_during(world, world.state, stages)
            if 4 in stages:
                expect_no_room(ended)
                expect("store_failure" in ended.stderr, f"no coded error: {ended}")
                # A look that fails for want of room must not spoil the one that follows.
                expect_no_room(world.finish(world.start(["show"])))
                (world.state / "filler").unlink()
            seen[check_account(world, ended)] += 1
    return f"{dict(seen)}; {world.costs()}"


def workspace_disk(world: World) -> str:
    with small_disk(world, world.workspace):
        world.reset()
        fill(world.workspace)
        for is_full_at_launch in True, False:
            ended = world.run() if is_full_at_launch else full_during(world, world.workspace, range(2, 5))
            # An undo with no room to work in must fail before it changes anything.
            (world.workspace / "filler").unlink()
            fill(world.workspace)
            before = contents(world.workspace)
            expect_no_room(world.finish(world.start(["undo"])))
            expect(contents(world.workspace) == before, "an undo that failed changed the workspace")
            (world.workspace / "filler").unlink()
            same("the account", check_account(world, ended), "whole")
    return world.costs()


def limited_to(descriptors: int) -> list[str]:
    return ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"]


# The keeper holds a descriptor for each socket file. The detached child has to be found without one.
HOARDER = """
use Socket;
respond;
fork or do { setsid; close STDOUT; sleep 1000 };
for my $n (1 .. 100) {
    my $socket;
    socket($socket, AF_UNIX, SOCK_STREAM, 0) && bind($socket, pack_sockaddr_un "$ENV{TMPDIR}/$n") and next;
    print "exhausted\\n" if $n > 10 && $!{EMFILE};
    last;
}
put '>>', 'edited', 'text';
print "1 0\\n";
"""


def descriptors(world: World) -> str:
    seen = Counter[str]()
    world.stand_in(IN_STAGES)
    for limit in range(4, 49):
        world.reset()
        seen[check_account(world, world.run(limited_to(limit)))] += 1
    expect(seen["refused"] and seen["whole"], f"the limits do not span what a run needs: {seen}")
    return f"{dict(seen)}; {world.costs()}"


def keeper_descriptors(world: World) -> str:
    world.stand_in(HOARDER)
    for limit in range(48, 52):
        world.reset()
        ended = world.run(limited_to(limit))
        expect("exhausted" in ended.stdout, f"the keeper never ran out: {ended}")
        same("the account", check_account(world, ended), "whole")
    return world.costs()


def inotify(world: World) -> str:
    world.stand_in("""
        for my $n (1 .. 50) { respond; make_path "$store/$id/$n"; respond 'text', "$id/$n/agent-$n" }
        nap 0.01 until -e '../bin/go';
        print "100 0\\n";
    """)
    limits = [("instances", 0), ("watches", 0), ("watches", 1), ("watches", 10)]
    for name, limit in limits:
        world.reset()
        # Under /proc/sys/user, each user namespace has its own.
        lower = f'echo {limit} >/proc/sys/user/max_inotify_{name} && exec "$@"'
        run = world.start(through=["unshare", "--map-root-user", "sh", "-c", lower, "sh"])
        world.await_events("model_response", 100)
        (world.root / "bin/go").touch()
        same("the account", check_account(world, world.finish_run(run)), "whole")
        (world.root / "bin/go").unlink()
    return f"captured live under {len(limits)} limits; {world.costs()}"
