//! Turns the grants into two Landlock layers: the keeper's, and the agent's inside it.
//! Every right is a hard requirement; what the kernel lacks was settled when the run was planned.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetCreated, RulesetError, RulesetStatus, Scope,
};
use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, OFlag};
use nix::sys::stat::{SFlag, fstat};

use crate::failure::{During, Result};
use crate::protocol::{Brokering, Landlock};
use crate::rules::{Permit, Rules, TERMINALS};
use crate::sys::dir::{entries, file_type, open_exactly};
use crate::sys::security::add_landlock_rule;

type Rights = BitFlags<AccessFs>;

pub struct Layer {
    ruleset: RulesetCreated,
    /// A second descriptor for `ruleset`, which does not lend its own.
    fd: OwnedFd,
    abi: ABI,
}

pub struct Layers {
    pub keeper: Layer,
    pub agent: Layer,
}

impl Layer {
    fn new(abi: ABI, scopes: BitFlags<Scope>, refuses_tcp: bool) -> Result<Self> {
        const STEP: &str = "create a Landlock ruleset";
        let create = || -> std::result::Result<_, RulesetError> {
            let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
            let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi))?;
            if refuses_tcp {
                ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
            }
            if scopes.is_empty() { ruleset.create() } else { ruleset.scope(scopes)?.create() }
        };
        let ruleset = create().during(STEP)?;
        let fd: Option<OwnedFd> = ruleset.try_clone().during(STEP)?.into();
        Ok(Self { ruleset, fd: fd.ok_or(Errno::EOPNOTSUPP).during(STEP)?, abi })
    }

    /// Rights that this kernel lacks, or that mean nothing for a single file, are left out.
    fn allow(&mut self, fd: BorrowedFd, is_dir: bool, rights: Rights) -> nix::Result<()> {
        let known =
            if is_dir { AccessFs::from_all(self.abi) } else { AccessFs::from_file(self.abi) };
        if rights.intersects(known) {
            add_landlock_rule(self.fd.as_fd(), fd, (rights & known).bits())?;
        }
        Ok(())
    }

    pub fn enforce(self, step: &str) -> Result<()> {
        match self.ruleset.restrict_self().during(step)?.ruleset {
            RulesetStatus::FullyEnforced => Ok(()),
            _ => Err(Errno::EOPNOTSUPP).during(step),
        }
    }
}

impl Layers {
    pub fn build(rules: &Rules, kernel: Landlock, brokering: Option<&Brokering>) -> Result<Self> {
        let has_broker = brokering.is_some();
        let fence = brokering.and_then(|it| it.fence.as_ref());
        let refuses_tcp = fence.is_some_and(|fence| fence.landlock_refuses_tcp);
        let abi = ABI::from(kernel.abi as i32);
        let scopes = if kernel.has_scopes { BitFlags::all() } else { BitFlags::empty() };
        // The keeper must be able to wake a suspended supervisor.
        let keeper = Layer::new(abi, scopes & !Scope::Signal, false)?;
        let mut layers = Self { keeper, agent: Layer::new(abi, scopes, refuses_tcp)? };

        let read = AccessFs::from_read(abi);
        let write = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        for grant in &rules.grants {
            let (keeper, mut agent) = match grant.permit {
                Permit::Read => (read, read),
                // Landlock is the floor: it never gives the agent what the broker refines.
                permit if has_broker && permit.is_brokered() => (write, read | AccessFs::IoctlDev),
                _ if has_broker && grant.path == Path::new(TERMINALS) => (write, Rights::empty()),
                _ => (write, write),
            };
            // Executing a file reads it with no open, so only Landlock can refuse that.
            if !rules.executable.is_empty() {
                agent.remove(AccessFs::Execute);
            }
            layers.allow(&grant.path, keeper, agent)?;
        }
        for path in &rules.executable {
            layers.allow(path, Rights::empty(), AccessFs::Execute.into())?;
        }
        if has_broker {
            // For naming threads. No narrower rule can cover those that have yet to start.
            layers.allow(Path::new("/proc"), AccessFs::WriteFile.into(), Rights::empty())?;
            // To make or replace one of these, the broker needs the directory above it.
            for path in rules.files.iter().chain(&rules.replaceable) {
                if let Some(above) = path.ancestors().skip(1).find(|dir| dir.is_dir()) {
                    layers.allow(above, write, Rights::empty())?;
                }
            }
        }
        for dir in rules.shared_dirs.iter().chain(&rules.widenable) {
            layers.allow(dir, write, Rights::empty())?;
        }
        for dir in &rules.listable {
            layers.allow(dir, AccessFs::ReadDir.into(), AccessFs::ReadDir.into())?;
        }
        for socket in &rules.sockets {
            layers.allow(socket, AccessFs::ResolveUnix.into(), AccessFs::ResolveUnix.into())?;
        }
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            layers.allow_reopening(stream);
        }
        Ok(layers)
    }

    /// No right to write goes with a spare, since it can be moved to the workspace.
    pub fn allow_spares_in(&mut self, dir: &Path) -> Result<()> {
        let read = AccessFs::from_read(self.agent.abi);
        entries(dir).try_for_each(|spare| self.allow(&spare.path(), Rights::empty(), read))
    }

    fn allow(&mut self, path: &Path, keeper: Rights, agent: Rights) -> Result<()> {
        let step = &*format!("grant {}", path.display());
        // The rules' paths have no links, so one that has appeared since is someone's doing.
        let fd = match open_exactly(path, OFlag::empty()) {
            // What is not there, or is out of this user's reach, needs no rule.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => return Ok(()),
            opened => opened.during(step)?,
        };
        let is_dir = file_type(&fstat(&fd).during(step)?) == SFlag::S_IFDIR;
        self.keeper.allow(fd.as_fd(), is_dir, keeper).during(step)?;
        self.agent.allow(fd.as_fd(), is_dir, agent).during(step)
    }

    /// Lets `/dev/stdout` and its kin be opened again, for no more than they are open for.
    fn allow_reopening(&mut self, stream: BorrowedFd) {
        let (Ok(flags), Ok(stat)) = (fcntl::fcntl(stream, FcntlArg::F_GETFL), fstat(stream)) else {
            return;
        };
        let read = Rights::from(AccessFs::ReadFile);
        let write = AccessFs::WriteFile | AccessFs::Truncate;
        let rights = match flags & libc::O_ACCMODE {
            libc::O_RDONLY => read,
            libc::O_WRONLY => write,
            _ => read | write,
        };
        let rights = match file_type(&stat) {
            SFlag::S_IFCHR => rights | AccessFs::IoctlDev,
            SFlag::S_IFREG | SFlag::S_IFIFO => rights,
            _ => return,
        };
        // A pipe takes no rule, and needs none.
        let _ = self.keeper.allow(stream, false, rights);
        let _ = self.agent.allow(stream, false, rights);
    }
}
