//! Showing bytes and counts to people.

use std::time::Duration;

use thousands::Separable;

/// A peer's bytes less their zero padding: quoted and escaped if they are mostly text, else hex.
pub fn bytes(bytes: &[u8]) -> String {
    let padding = bytes.rchunks_exact(8).take_while(|word| *word == [0; 8]).count() * 8;
    let bytes = &bytes[..bytes.len() - padding];
    let used = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let printable = used.iter().filter(|byte| (b' '..=b'~').contains(byte)).count();
    match used {
        [] => "none".into(),
        _ if printable * 4 >= used.len() * 3 => format!("\"{}\"", used.escape_ascii()),
        // With no spaces, or after `0x`, it would look like a number.
        _ => {
            let mut text = String::with_capacity(3 * used.len() + 1);
            for (byte, before) in
                used.iter().zip(std::iter::once('[').chain(std::iter::repeat(' ')))
            {
                text.push(before);
                text.push_str(const_hex::Buffer::<1>::new().format(&[*byte]));
            }
            text + "]"
        }
    }
}

/// As [`bytes`], cut to fit in a diagram.
pub(crate) fn brief_bytes(data: &[u8]) -> String {
    const WIDTH: usize = 28;
    let whole = bytes(data);
    whole
        .get(..WIDTH - 3)
        .filter(|_| whole.len() > WIDTH)
        .map_or(whole.clone(), |start| format!("{start}..."))
}

/// A time with three significant digits or so.
pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.2} s"),
        seconds if seconds >= 1e-3 => format!("{:.2} ms", seconds * 1e3),
        seconds => format!("{:.0} us", seconds * 1e6),
    }
}

/// As in "1 connection" and "2 connections".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{} {noun}s", number.separate_with_commas()),
    }
}
