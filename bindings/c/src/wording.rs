//! The manager's errors, with C's names in place of Rust's.

use core::fmt::{self, Write};

use rdma_cep::{CallError, Counter, State};

use crate::error::{self, RCEP_ERR_NO_ROOM};
use crate::text::Text;

pub(crate) fn write(output: &mut Text<'_>, error: CallError) -> fmt::Result {
    match error {
        CallError::WrongState { call: "delay", state: State::Established, .. } => {
            output.write_str("cannot delay now: the handshake is over")
        }
        CallError::WrongState { call, remedy, .. } => {
            write!(output, "cannot {call} now: ")?;
            // Every second piece is the name of a call or of an event.
            remedy.split('`').enumerate().try_for_each(|(index, piece)| match index % 2 {
                0 => output.write_str(piece),
                _ => write_name(output, piece),
            })
        }
        CallError::Busy(Counter::ConnectionsFull) => output.write_str(
            "rcep_config.max_connections is reached: raise it, or call rcep_destroy for what has ended",
        ),
        // C has no settings for the other limits.
        CallError::Busy(_) => output.write_bytes(error::text(RCEP_ERR_NO_ROOM).to_bytes()),
        CallError::ServiceInUse(service) => match service.port() {
            Some(port) => write!(output, "port {port} already has a listener: choose another"),
            None => write!(output, "service {service} already has a listener: choose another"),
        },
        other => write!(output, "{other}"),
    }
}

fn write_name(output: &mut Text<'_>, name: &str) -> fmt::Result {
    if name.starts_with(|first: char| first.is_ascii_lowercase()) {
        return write!(output, "rcep_{name}");
    }
    output.write_str("RCEP_EVENT_")?;
    name.chars().try_for_each(|letter| output.write_char(letter.to_ascii_uppercase()))
}
