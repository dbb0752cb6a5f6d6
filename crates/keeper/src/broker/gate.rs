//! Keeps a path meaning the same from the decision to the act.
//! A call that moves names runs alone, and all others run side by side.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use nix::errno::Errno;

#[derive(Default)]
pub struct Gate(RwLock<State>);

#[derive(Default)]
pub struct State {
    /// How many calls have run alone.
    moves: u64,
    is_closed: bool,
}

/// Held from the first look at a path until the call has been performed.
pub enum Turn<'a> {
    Shared(RwLockReadGuard<'a, State>),
    Alone(RwLockWriteGuard<'a, State>),
}

/// What a shared turn knew when it was left. A turn that ran alone can never be taken up again.
pub struct LeftTurn(Option<u64>);

impl Gate {
    pub fn enter(&self, alone: bool) -> nix::Result<Turn<'_>> {
        let turn = if alone {
            let mut state = self.0.write().unwrap_or_else(PoisonError::into_inner);
            state.moves += 1;
            Turn::Alone(state)
        } else {
            Turn::Shared(self.0.read().unwrap_or_else(PoisonError::into_inner))
        };
        if turn.state().is_closed { Err(Errno::ESHUTDOWN) } else { Ok(turn) }
    }

    /// Takes a turn up again, unless what was decided in it may no longer hold.
    pub fn reenter(&self, left: LeftTurn) -> nix::Result<Option<Turn<'_>>> {
        let LeftTurn(Some(moves)) = left else { return Ok(None) };
        let turn = self.enter(false)?;
        Ok((turn.state().moves == moves).then_some(turn))
    }

    /// Waits for the turns in progress, and refuses all later ones.
    pub fn close(&self) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).is_closed = true;
    }
}

impl Turn<'_> {
    pub fn leave(self) -> LeftTurn {
        match self {
            Self::Shared(state) => LeftTurn(Some(state.moves)),
            Self::Alone(_) => LeftTurn(None),
        }
    }

    fn state(&self) -> &State {
        match self {
            Self::Shared(state) => state,
            Self::Alone(state) => state,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decision_does_not_outlast_a_move() {
        let gate = Gate::default();
        let left = gate.enter(false).unwrap().leave();
        drop(gate.enter(false));
        let left = gate.reenter(left).unwrap().expect("nothing has moved").leave();
        let left_alone = gate.enter(true).unwrap().leave();
        assert!(gate.reenter(left).unwrap().is_none());
        assert!(gate.reenter(left_alone).unwrap().is_none());
    }

    #[test]
    fn nothing_enters_once_it_is_closed() {
        let gate = Gate::default();
        let left = gate.enter(false).unwrap().leave();
        gate.close();
        assert_eq!(gate.enter(false).err(), Some(Errno::ESHUTDOWN));
        assert_eq!(gate.enter(true).err(), Some(Errno::ESHUTDOWN));
        assert_eq!(gate.reenter(left).err(), Some(Errno::ESHUTDOWN));
    }
}
