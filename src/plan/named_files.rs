//! The files and descriptors that a command's arguments name. The CLI can read each input and
//! write each output, or the launch is refused: some CLIs go on without a word.

use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::enforcement::Mode;
use super::policy::Rules;
use super::trust::Trust;
use crate::contract::path::{covers, resolve};
use crate::contract::{Access, Contract, Grant, Source};
use crate::error::{Code, Error, Result};
use crate::harness::Harness;
use crate::harness::invocation::Invocation;
use crate::text::shell_quote;

/// The keeper has room for this many.
const MAX_NAMED_DESCRIPTORS: usize = 32;
const DESCRIPTOR_DIRS: [&str; 2] = ["/dev/fd/", "/proc/self/fd/"];

struct Named {
    /// The flag and its value, as a message gives them.
    argument: String,
    real: PathBuf,
    /// Why it gets no grant.
    withheld: Option<&'static str>,
}

#[derive(Default)]
pub struct NamedFiles {
    inputs: Vec<Named>,
    outputs: Vec<Named>,
    has_json_contract: bool,
}

/// The caller's descriptors that an argument names, as a shell's `<(...)` does.
pub fn descriptors(command: &[OsString]) -> Result<Vec<RawFd>> {
    let parts = command.iter().flat_map(|arg| arg.as_bytes().split(|byte| b"=,".contains(byte)));
    let mut numbers: Vec<_> = parts.filter_map(number_of).filter(|&fd| is_inherited(fd)).collect();
    numbers.sort();
    numbers.dedup();
    if numbers.len() > MAX_NAMED_DESCRIPTORS {
        let what = format!("the arguments name more than {MAX_NAMED_DESCRIPTORS} descriptors");
        return Err(Code::LimitExceeded.error(what, "Use files for some of them."));
    }
    Ok(numbers)
}

fn number_of(path: &[u8]) -> Option<RawFd> {
    let path = std::str::from_utf8(path).ok()?;
    let number = DESCRIPTOR_DIRS.iter().find_map(|dir| path.strip_prefix(dir))?.parse().ok()?;
    (number > libc::STDERR_FILENO).then_some(number)
}

/// Every descriptor that stockade opens itself is closed on exec, and so none that it inherited is.
fn is_inherited(fd: RawFd) -> bool {
    flags_of(fd).is_some_and(|flags| flags & libc::O_CLOEXEC == 0)
}

fn flags_of(fd: RawFd) -> Option<i32> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
    let octal = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
    i32::from_str_radix(octal.trim(), 8).ok()
}

impl NamedFiles {
    pub fn find(
        harness: Option<&Harness>,
        command: &[OsString],
        descriptors: &[RawFd],
        rules: &Rules,
        trust: &Trust,
    ) -> Self {
        let mut found = Self { has_json_contract: rules.has_json_contract(), ..Self::default() };
        // Opening `/dev/fd/N` opens the file again, which takes a grant. A pipe needs none.
        for &fd in descriptors {
            let name = format!("/dev/fd/{fd}");
            let Ok(real) = Path::new(&name).canonicalize() else { continue };
            let access = flags_of(fd).unwrap_or_default() & libc::O_ACCMODE;
            if access != libc::O_WRONLY {
                found.add_input(name.clone(), &real, trust);
            }
            if access != libc::O_RDONLY && real.is_file() {
                found.add_output(name, &real, trust);
            }
        }
        let Some(harness) = harness else { return found };
        let (files, mut call) = (&harness.files, Invocation::new(harness, command));
        if let Some(from_policy) = rules.args.get(&harness.name) {
            call.args.push(&harness.syntax, from_policy);
        }
        for item in &call.args.items {
            let is_list = item.is_flag(&files.comma_flags);
            let values = item.values().iter().map(|value| value.as_bytes());
            for value in values.flat_map(|value| value.split(|&byte| is_list && byte == b',')) {
                let (flag, value) =
                    (item.flag.as_deref().unwrap_or_default(), OsStr::from_bytes(value));
                let argument = || format!("{flag} {}", value.display());
                if item.is_flag(&files.read_flags) {
                    found.add_input(argument(), &trust.workspace.join(value), trust);
                } else if item.is_flag(&files.write_flags) {
                    found.add_output(argument(), &trust.workspace.join(value), trust);
                }
            }
        }
        found
    }

    /// The CLI reports a file that is missing, and some flags take JSON in place of a file.
    fn add_input(&mut self, argument: String, path: &Path, trust: &Trust) {
        let Ok(real) = path.canonicalize() else { return };
        if real.metadata().is_ok_and(|found| found.is_file() || found.file_type().is_fifo()) {
            let withheld = self.why_withheld(path, &real, trust);
            self.inputs.push(Named { argument, real, withheld });
        }
    }

    fn add_output(&mut self, argument: String, path: &Path, trust: &Trust) {
        // The broker lets the standard streams be opened again, and `find` sees to the others.
        let is_descriptor = DESCRIPTOR_DIRS.iter().any(|dir| path.starts_with(dir))
            || path.parent() == Some(Path::new("/dev"));
        let (Ok(resolved), Some(dir)) = (resolve(path), path.parent()) else { return };
        if is_descriptor || path.is_dir() || !dir.is_dir() {
            return;
        }
        let existing = if path.symlink_metadata().is_ok() { path } else { dir };
        let withheld = self.why_withheld(existing, &resolved.real, trust);
        self.outputs.push(Named { argument, real: resolved.real, withheld });
    }

    fn why_withheld(&self, path: &Path, real: &Path, trust: &Trust) -> Option<&'static str> {
        if self.has_json_contract {
            Some("a JSON contract grants only what it lists")
        } else if covers(&trust.host.state_dir, real) {
            Some("it lies in the state directory")
        } else if trust.follow(path).is_none() {
            Some("an agent could have made the link that leads to it")
        } else {
            None
        }
    }

    /// These grants have the source `settings`, which is no part of a run's authority. An SDK names
    /// a new temporary file on each turn, and that must not cost the session its HOME and its cache.
    pub fn grant_inputs(&self, contract: &mut Contract) {
        for input in self.inputs.iter().filter(|input| input.withheld.is_none()) {
            contract.grants.push(Grant::new(&input.real, Access::Read, Source::Settings));
        }
    }

    /// Comes after the grants are classified, so that an output does not have every read trapped.
    pub fn grant_outputs(&self, contract: &mut Contract, mode: Mode) -> Result<()> {
        for output in &self.outputs {
            let given = contract.grant_for(&output.real).map(|grant| grant.access);
            let is_closed = contract.protection_of(&output.real).is_some()
                || contract.hiding_of(&output.real).is_some();
            if is_closed {
                let remedy = "Name another file.";
                return Err(output.refusal("written", "it is protected or hidden", remedy));
            } else if given == Some(Access::Write)
                || given == Some(Access::Markdown) && output.real.extension() == Some("md".as_ref())
            {
                continue;
            } else if let Some(why) = output.withheld {
                return Err(output.refusal("written", why, &self.remedy(output, Access::Write)));
            } else if mode != Mode::Full {
                let why = "`landlock` enforcement cannot grant a single file";
                return Err(output.refusal("written", why, "Grant its directory with -w."));
            }
            contract.grants.push(Grant::new(&output.real, Access::Write, Source::Settings));
            contract.files.push(output.real.clone());
        }
        Ok(())
    }

    /// `contract` must be whole.
    pub fn check_inputs(&self, contract: &Contract) -> Result<()> {
        for input in &self.inputs {
            if contract.hiding_of(&input.real).is_some() {
                return Err(input.refusal("read", "it is hidden", "Name another file."));
            } else if contract.grant_for(&input.real).is_none() {
                let why = input.withheld.unwrap_or("no grant covers it");
                return Err(input.refusal("read", why, &self.remedy(input, Access::Read)));
            }
        }
        Ok(())
    }

    fn remedy(&self, file: &Named, access: Access) -> String {
        let path = shell_quote(&file.real.to_string_lossy());
        match (self.has_json_contract, access) {
            (true, Access::Read) => format!("Add {path} to the contract's `read_roots`."),
            (true, _) => "Name a file that the contract lets the run write.".into(),
            (false, _) => format!("If you mean {path}, name it directly, or a copy of it."),
        }
    }
}

impl Named {
    fn refusal(&self, done: &str, why: &str, remedy: &str) -> Error {
        let what = format!("`{}` cannot be {done} in the run: {why}", self.argument);
        Code::InvalidArguments.error(what, remedy)
    }
}
