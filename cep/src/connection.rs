//! One connection or look-up, which the protocol calls a connection endpoint (CEP).
//!
//! Nothing here knows that there are others: the manager finds the CEP that a message is for, and
//! carries out the steps of its machine.
//!
//! | File | Job |
//! |---|---|
//! | [`machine`] | What each call, message and timer does in each state |
//! | [`record`] | The CEP itself: its machine, and the numbers of both sides |
//! | [`history`] | The messages that it keeps, which hold the private data |
//! | [`compose`] | Writing the messages that it sends |
//! | [`negotiate`] | What its REQ and REP mean for our QP |
//! | [`timing`] | How long it waits |
//! | [`alternate`] | Alternate paths and migration |
//! | [`peer_address`] | Who counts as its peer |

pub(crate) mod alternate;
pub(crate) mod compose;
pub(crate) mod history;
pub(crate) mod machine;
pub(crate) mod negotiate;
pub(crate) mod peer_address;
pub(crate) mod record;
pub(crate) mod timing;
