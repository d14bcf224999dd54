//! Writing C strings.

use core::fmt;

/// A C string that is being written. What does not fit is cut off.
pub(crate) struct Text<'a>(&'a mut [u8]);

impl<'a> Text<'a> {
    /// `room` has at least one byte, for the zero at the end.
    pub(crate) fn over(room: &'a mut [u8]) -> Self {
        room.fill(0);
        Self(room)
    }

    pub(crate) fn write_bytes(&mut self, bytes: &[u8]) -> fmt::Result {
        let len = bytes.len().min(self.0.len() - 1);
        self.0.split_off_mut(..len).ok_or(fmt::Error)?.copy_from_slice(&bytes[..len]);
        Ok(())
    }
}

impl fmt::Write for Text<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write_bytes(text.as_bytes())
    }
}
