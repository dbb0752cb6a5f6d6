//! Turns a Plan's grants into two Landlock layers: the keeper's, and the agent's inside it.
//! Every right is a hard requirement; what the kernel lacks was settled when the Plan was made.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{SFlag, fstat};

use crate::contract::Access;
use crate::error::{Context, Result};
use crate::plan::Launch;
use crate::plan::enforcement::Gap;
use crate::sys::dir::file_type;

type Rights = BitFlags<AccessFs>;

pub struct Layer {
    ruleset: RulesetCreated,
    abi: ABI,
}

pub struct Layers {
    pub keeper: Layer,
    pub agent: Layer,
}

impl Layer {
    fn new(abi: ABI, scoped: bool) -> io::Result<Self> {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi));
        if scoped {
            ruleset = ruleset
                .and_then(|ruleset| ruleset.scope(Scope::Signal | Scope::AbstractUnixSocket));
        }
        Ok(Self { ruleset: ruleset.and_then(Ruleset::create).map_err(io::Error::other)?, abi })
    }

    fn allow(&mut self, fd: BorrowedFd, rights: Rights) -> io::Result<()> {
        let is_dir = file_type(&fstat(fd)?) == SFlag::S_IFDIR;
        let rights = rights
            & if is_dir { AccessFs::from_all(self.abi) } else { AccessFs::from_file(self.abi) };
        if !rights.is_empty() {
            (&mut self.ruleset).add_rule(PathBeneath::new(fd, rights)).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn enforce(self) -> io::Result<()> {
        match self.ruleset.restrict_self().map_err(io::Error::other)?.ruleset {
            RulesetStatus::FullyEnforced => Ok(()),
            status => Err(io::Error::other(format!("the kernel reports {status:?}"))),
        }
    }
}

impl Layers {
    pub fn build(launch: &Launch, abi: u32) -> Result<Self> {
        let abi = ABI::from(abi as i32);
        let create = |scoped| Layer::new(abi, scoped).step("create a Landlock ruleset");
        // The keeper stays unscoped, since it must wake a suspended supervisor.
        let (keeper, agent) = (create(false)?, create(launch.enforcement.enforces(Gap::Signals))?);
        let mut layers = Self { keeper, agent };
        let read = AccessFs::from_read(abi);
        let write = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        for grant in &launch.contract.grants {
            layers.allow(&grant.path, if grant.access == Access::Write { write } else { read })?;
        }
        for socket in &launch.contract.sockets {
            layers.allow(socket, AccessFs::ResolveUnix.into())?;
        }
        for fd in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            // Pipes and sockets take no rule, and need none.
            let _ = layers.allow_reopening(fd);
        }
        Ok(layers)
    }

    fn allow(&mut self, path: &Path, rights: Rights) -> Result<()> {
        let granted = match open_exactly(path) {
            Ok(fd) => self.allow_both(fd.as_fd(), rights),
            // What is not there, or is out of this user's reach, needs no rule.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => Ok(()),
            Err(errno) => Err(errno.into()),
        };
        granted.step(&format!("grant {}", path.display()))
    }

    fn allow_both(&mut self, fd: BorrowedFd, rights: Rights) -> io::Result<()> {
        self.keeper.allow(fd, rights)?;
        self.agent.allow(fd, rights)
    }

    /// Lets `/dev/stdout` and its kin be opened again, for no more than they are open for.
    fn allow_reopening(&mut self, fd: BorrowedFd) -> io::Result<()> {
        let flags = OFlag::from_bits_retain(fcntl::fcntl(fd, FcntlArg::F_GETFL)?);
        let (read, write) =
            (Rights::from(AccessFs::ReadFile), AccessFs::WriteFile | AccessFs::Truncate);
        let rights = match flags & OFlag::O_ACCMODE {
            OFlag::O_RDONLY => read,
            OFlag::O_WRONLY => write,
            _ => read | write,
        };
        match file_type(&fstat(fd)?) {
            SFlag::S_IFCHR => self.allow_both(fd, rights | AccessFs::IoctlDev),
            SFlag::S_IFREG | SFlag::S_IFIFO => self.allow_both(fd, rights),
            _ => Ok(()),
        }
    }
}

/// The Plan's paths have no links, so one that has appeared since is someone's doing.
fn open_exactly(path: &Path) -> nix::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    fcntl::openat2(fcntl::AT_FDCWD, path, how)
}
