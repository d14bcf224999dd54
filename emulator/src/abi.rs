//! All that the shim and the server share: their protocol, and the layouts of their common memory.
//!
//! The shim includes these files, so they use no crate. Nothing here allocates, since a program may
//! call from a signal handler. Each file uses only those above it.
//!
//! | File | Job |
//! |---|---|
//! | [`codes`] | The kernel's numbers for commands and errors |
//! | [`protocol`] | The messages on a channel |
//! | [`yielding`] | Waiting briefly without sleeping |
//! | [`area`], [`caller`] | Where replies go, and the shim's half of a call |
//! | [`word`] | Shared memory, a word at a time |
//! | [`work`] | The entries of queues |
//! | [`loan`] | The terms on which a process may carry a QP's messages itself |
//! | [`ring`] | The queues that the rxe provider maps |
//! | [`process`] | What a process shows of itself |
//! | [`directory`] | Where a context's queues and regions are |
//! | [`direct`] | Carrying a message in the process that posts it |

#[path = "abi/area.rs"]
pub mod area;
#[path = "abi/caller.rs"]
pub mod caller;
#[path = "abi/codes.rs"]
pub mod codes;
#[path = "abi/direct.rs"]
pub mod direct;
#[path = "abi/directory.rs"]
pub mod directory;
#[path = "abi/loan.rs"]
pub mod loan;
#[path = "abi/process.rs"]
pub mod process;
#[path = "abi/protocol.rs"]
pub mod protocol;
#[path = "abi/ring.rs"]
pub mod ring;
#[path = "abi/word.rs"]
pub mod word;
#[path = "abi/work.rs"]
pub mod work;
#[path = "abi/yielding.rs"]
pub mod yielding;
