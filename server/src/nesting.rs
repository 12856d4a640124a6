//! Following the brackets of JSON text without parsing it.

/// How deep the bytes so far are inside objects and arrays.
#[derive(Debug, Default)]
pub(crate) struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Takes one byte and returns the depth after it.
    fn step(&mut self, byte: u8) -> usize {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth
    }

    /// Takes the next text of an object or array, and returns how much of it the value needs if it ends there.
    pub fn find_end(&mut self, text: &str) -> Option<usize> {
        text.bytes().position(|byte| self.step(byte) == 0).map(|last| last + 1)
    }
}
