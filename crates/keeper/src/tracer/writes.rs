//! Finishes a write that was cut short only because its thread is traced.
//!
//! An ignored signal, such as a child's exit, ends a traced thread's blocking write with what it has
//! written so far. Some programs, unbuffered Python among them, drop the rest without a word. So the
//! thread is made to write the rest, and is then given the sum as the result of its one call.

use std::collections::HashMap;

use nix::unistd::Pid;

use crate::sys::ptrace::{CALL_TRAP, Registers};
use crate::tree;

#[derive(Default)]
pub struct CutWrites(HashMap<Pid, CutWrite>);

struct CutWrite {
    /// As they were when the program's own call returned.
    registers: Registers,
    has_begun_rest: bool,
}

impl CutWrites {
    /// Call this when `signal` is about to be delivered. If it returns true, the thread has been set
    /// to write the rest, and must trap when that call begins and ends.
    pub fn continue_if_cut(&mut self, thread: Pid, signal: i32) -> bool {
        // A write raises the last two itself, when it cannot go on.
        if [0, libc::SIGPIPE, libc::SIGXFSZ].contains(&signal) {
            return false;
        }
        let Some(registers) = Registers::of(thread) else { return false };
        let (call, written) = (registers.call(), registers.result());
        let [_, buffer, length, ..] = call.arguments;
        let is_cut = [libc::SYS_write, libc::SYS_sendto].contains(&call.number)
            && written > 0
            && (written as u64) < length;
        // A signal that has a handler cuts a write short outside stockade too.
        if !is_cut || tree::may_handle(thread, signal) {
            return false;
        }
        let written = written as u64;
        registers.repeating_call(buffer.wrapping_add(written), length - written).store(thread);
        self.0.insert(thread, CutWrite { registers, has_begun_rest: false });
        true
    }

    /// Call this first at every trap. It returns true if the rest is about to be written.
    pub fn on_trap(&mut self, thread: Pid, signal: i32) -> bool {
        let Some(CutWrite { registers, has_begun_rest }) = self.0.remove(&thread) else {
            return false;
        };
        if signal == CALL_TRAP && !has_begun_rest {
            self.0.insert(thread, CutWrite { registers, has_begun_rest: true });
            return true;
        }
        // Either the rest has been tried, or something else has come first.
        let rest = match Registers::of(thread) {
            Some(now) if has_begun_rest => now.result().max(0),
            _ => 0,
        };
        registers.with_result(registers.result() + rest).store(thread);
        false
    }

    pub fn forget(&mut self, thread: Pid) {
        self.0.remove(&thread);
    }
}
