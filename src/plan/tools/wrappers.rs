//! Writes out the scripts that stand in for a tool's command. They run confined, like the tool.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::definition::Tool;
use super::planner::{Planner, Script};
use crate::text;

pub fn write(planner: &mut Planner, tool: &Tool) {
    let (Some(wrapper), Some(command)) = (&tool.wrapper, tool.commands.first()) else { return };
    let Some(program) = planner.program(command.as_ref()) else { return };
    let mut content = OsString::from("#!/bin/sh\n");
    content.push(assignment("program", &program));
    for (name, places) in &wrapper.places {
        let place = places.iter().find_map(|place| place.locate(planner.run.trust.host));
        content.push(assignment(name, &place.unwrap_or_default()));
    }
    content.push(wrapper.script.replace("\r\n", "\n"));
    planner.setup.scripts.retain(|script| script.command != *command);
    planner.setup.scripts.push(Script { command: command.clone(), content });
}

fn assignment(name: &str, path: &Path) -> OsString {
    let bytes = path.as_os_str().as_bytes();
    let quoted = text::replace(bytes, b"'", br"'\''").unwrap_or(bytes.into());
    OsString::from_vec([name.as_bytes(), b"='", &quoted, b"'\n"].concat())
}
