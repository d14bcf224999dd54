//! The real system: its random numbers, and the states of its threads.

use std::time::Duration;
use std::{fs, thread};

use super::{System, ThreadState};

/// This many pauses in a row only yield the processor.
const QUICK_PAUSES: u32 = 64;

pub(crate) struct Linux;

impl System for Linux {
    fn random(&mut self) -> u32 {
        getrandom::u32().expect("the kernel has given random numbers before")
    }

    fn state_of(&mut self, thread: u32) -> ThreadState {
        let status = fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
        // The state follows the thread's name, which may hold any byte.
        match status.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1)) {
            Some(b'R' | b'D') => ThreadState::Running,
            None | Some(b'Z' | b'X') => ThreadState::Gone,
            Some(_) => ThreadState::Halted,
        }
    }

    fn pause(&mut self, pauses: u32) {
        if pauses < QUICK_PAUSES {
            thread::yield_now()
        } else {
            thread::sleep(Duration::from_micros(100))
        }
    }
}
