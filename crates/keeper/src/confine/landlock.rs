//! Turns a Plan's grants into two Landlock layers: the keeper's, and the agent's inside it.
//! Every right is a hard requirement; what the kernel lacks was settled when the Plan was made.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::stat::{SFlag, fstat};

use crate::contract::Access;
use crate::contract::decide::TERMINALS;
use crate::error::{Context, Result};
use crate::files::dir::{file_type, open_exactly};
use crate::plan::Launch;
use crate::plan::enforcement::{Gap, Mode};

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
    fn new(abi: ABI, scopes: BitFlags<Scope>) -> io::Result<Self> {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi));
        if !scopes.is_empty() {
            ruleset = ruleset.and_then(|ruleset| ruleset.scope(scopes));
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
        let (abi, contract) = (ABI::from(abi as i32), &launch.contract);
        let scopes = if launch.enforcement.enforces(Gap::Signals) {
            BitFlags::all()
        } else {
            BitFlags::empty()
        };
        let create = |scopes| Layer::new(abi, scopes).step("create a Landlock ruleset");
        // The keeper must be able to wake a suspended supervisor.
        let mut layers = Self { keeper: create(scopes & !Scope::Signal)?, agent: create(scopes)? };
        let read = AccessFs::from_read(abi);
        let write = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        let brokered = launch.enforcement.mode == Mode::Full;
        for grant in &contract.grants {
            let (keeper, agent) = match grant.access {
                Access::Read => (read, read),
                // Landlock is the floor: it never gives the agent what the broker refines.
                _ if brokered && grant.is_brokered() => (write, read | AccessFs::IoctlDev),
                _ if brokered && grant.path == Path::new(TERMINALS) => (write, Rights::empty()),
                _ => (write, write),
            };
            layers.allow(&grant.path, keeper, agent)?;
        }
        // To make or replace these, the broker needs the directory above them.
        for path in contract.files.iter().chain(&contract.replaceable).filter(|_| brokered) {
            let above = path.ancestors().skip(1).find(|dir| dir.is_dir());
            above.map(|dir| layers.allow(dir, write, Rights::empty())).transpose()?;
        }
        for socket in &contract.sockets {
            layers.allow(socket, AccessFs::ResolveUnix.into(), AccessFs::ResolveUnix.into())?;
        }
        for fd in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            // Pipes and sockets take no rule, and need none.
            let _ = layers.allow_reopening(fd);
        }
        Ok(layers)
    }

    fn allow(&mut self, path: &Path, keeper: Rights, agent: Rights) -> Result<()> {
        // The Plan's paths have no links, so one that has appeared since is someone's doing.
        let granted = match open_exactly(path, OFlag::empty()) {
            Ok(fd) => self
                .keeper
                .allow(fd.as_fd(), keeper)
                .and_then(|()| self.agent.allow(fd.as_fd(), agent)),
            // What is not there, or is out of this user's reach, needs no rule.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => Ok(()),
            Err(errno) => Err(errno.into()),
        };
        granted.step(&format!("grant {}", path.display()))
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
        let rights = match file_type(&fstat(fd)?) {
            SFlag::S_IFCHR => rights | AccessFs::IoctlDev,
            SFlag::S_IFREG | SFlag::S_IFIFO => rights,
            _ => return Ok(()),
        };
        self.keeper.allow(fd, rights).and_then(|()| self.agent.allow(fd, rights))
    }
}
